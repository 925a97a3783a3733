//! Chooses the offer to buy next for a stock of pods.

use crate::{amounts, demand::Class, sites::Offer, stock::Stock, worth};

/// How many offers each estimate nominates for a trial packing.
const NOMINEES: usize = 4;
/// How much of an offer's score comes from its fit to all waiting pods. Without it, odd shapes
/// would skim off the pods that the others need for balance.
const FORESIGHT: f64 = 0.25;
/// How much dearer one node may be than two.
pub(crate) const NEAR_TIE: f64 = 1.02;
/// From this many pods on, a remainder is taken to pack about as well as the rest did.
const MANY_PODS: usize = 8;

/// Tips near-ties towards larger nodes, by about one percent for twice the size.
pub(crate) fn size_bonus(size: f64) -> f64 {
    size.powf(0.015)
}

/// An offer to buy, and to keep buying while it does as well.
pub(crate) struct Pick {
    pub(crate) offer: usize,
    unit_prices: Vec<f64>,
    worth: f64,
    stock_len: usize,
}

fn worth_of(amounts: impl Iterator<Item = f64>, unit_prices: &[f64]) -> f64 {
    amounts.zip(unit_prices).map(|(amount, price)| amount * price).sum()
}

fn floats(amounts: &[i64]) -> impl Iterator<Item = f64> {
    amounts.iter().map(|&amount| amount as f64)
}

impl Pick {
    /// Whether it is still a good choice, given that it would now hold `used` and leave `stock`.
    pub(crate) fn holds(&self, used: &[i64], stock: &Stock) -> bool {
        stock.len() * 10 >= self.stock_len * 9
            && worth_of(floats(used), &self.unit_prices) >= self.worth * 0.99
    }

    /// The best of `menu` for a node that starts with `seed`, the top of `shelf`.
    pub(crate) fn new(
        offers: &[Offer],
        menu: &[usize],
        stock: &mut Stock,
        (shelf, seed): (usize, &Class),
    ) -> Option<Self> {
        let total = stock.total();
        let unit_prices =
            worth::unit_prices(&total, menu.iter().map(|&o| (&*offers[o].room, offers[o].cost())));
        let worth = |amounts: &[i64]| worth_of(floats(amounts), &unit_prices);
        let score = |worth: f64, offer: usize| worth * size_bonus(worth) / offers[offer].cost();
        let fitting =
            || menu.iter().copied().filter(|&o| amounts::fits(&seed.need, &offers[o].room));

        let all = worth_of(total.iter().copied(), &unit_prices);
        let of_average = |room: &[i64]| all * amounts::copies(total.iter().copied(), room).min(1.0);
        let when_full =
            |room: &[i64]| worth_of(floats(room).zip(&total).map(|(r, t)| r.min(*t)), &unit_prices);
        let of_seeds = |room: &[i64]| {
            (worth(&seed.need) * amounts::copies(floats(&seed.need), room).floor())
                .min(of_average(room))
        };
        let mut nominees: Vec<_> = fitting().take(1).collect();
        for estimate in [&of_average as &dyn Fn(&[i64]) -> f64, &when_full, &of_seeds] {
            let mut ranked: Vec<_> =
                fitting().map(|o| (score(estimate(&offers[o].room), o), o)).collect();
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            let fresh =
                ranked.into_iter().map(|(_, offer)| offer).filter(|o| !nominees.contains(o));
            nominees.extend(fresh.take(NOMINEES).collect::<Vec<_>>());
        }
        nominees.sort_by(|&a, &b| offers[a].cost().total_cmp(&offers[b].cost()).then(a.cmp(&b)));

        let trials = nominees.into_iter().map(|offer| {
            let load = stock.take(&offers[offer].room, Some(shelf));
            stock.put_back(&load, 0);
            let packed = worth(&load.used);
            let blended = packed * (1.0 - FORESIGHT)
                + of_average(&offers[offer].room).min(packed) * FORESIGHT;
            (score(blended, offer), offer, load)
        });
        let (_, mut offer, load) =
            trials.reduce(|best, next| if next.0 > best.0 { next } else { best })?;

        // Greed ends in a trail of ever smaller nodes, where one may cost no more.
        let holding =
            |need: &[i64]| menu.iter().copied().find(|&o| amounts::fits(need, &offers[o].room));
        let mut rest = stock.sum();
        if let Some(whole) = holding(&rest) {
            amounts::subtract(&mut rest, &load.used);
            let rest_cost = match (stock.len() - load.items().len(), holding(&rest)) {
                (0, _) | (_, None) => 0.0,
                (MANY_PODS.., Some(next)) => offers[next].cost().min(worth(&rest) * 1.15),
                (_, Some(next)) => offers[next].cost(),
            };
            if offers[whole].cost() <= (offers[offer].cost() + rest_cost) * NEAR_TIE {
                offer = whole;
            }
        }
        Some(Self { offer, worth: worth(&load.used), stock_len: stock.len(), unit_prices })
    }
}
