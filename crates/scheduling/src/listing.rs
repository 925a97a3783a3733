//! The alternatives that a claim lists.
//!
//! A claim can only say "one of these types, in one of these zones, bought in one of these ways",
//! and a launch may pick any combination. So each combination that exists must suit the pods.

use std::collections::BTreeSet;

use fixedbitset::FixedBitSet;
use lifecycle_core::Quantity;

use crate::{amounts, mask::Mask, sites::Sites};

/// The most types that a claim lists, unless `minValues` needs more.
const MOST_TYPES: usize = 60;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Listing {
    /// The offer that a launch tries first.
    pub(crate) chosen: usize,
    pub(crate) kinds: Vec<usize>,
    /// The allowed values on each of the template's axes.
    pub(crate) axes: Vec<Vec<bool>>,
}

/// What a node's alternatives must satisfy.
pub(crate) struct Brief<'b> {
    pub(crate) sites: &'b Sites<'b>,
    pub(crate) allowed: &'b Mask,
    pub(crate) used: &'b [i64],
    /// The most capacity that a listed type may have.
    pub(crate) spendable: &'b [Quantity],
}

impl Listing {
    fn spans(&self, sites: &Sites, offer: usize) -> bool {
        self.axes.iter().zip(&sites.offers[offer].position).all(|(axis, &value)| axis[value])
    }

    fn offers_of<'l>(&'l self, sites: &'l Sites, kind: usize) -> impl Iterator<Item = usize> + 'l {
        sites.kinds[kind].offers.iter().copied().filter(move |&offer| self.spans(sites, offer))
    }

    pub(crate) fn offers<'l>(&'l self, sites: &'l Sites) -> impl Iterator<Item = usize> + 'l {
        self.kinds.iter().flat_map(move |&kind| self.offers_of(sites, kind))
    }

    /// What it counts for against its pool's limits.
    pub(crate) fn charge(&self, sites: &Sites) -> Vec<Quantity> {
        let mut charge = sites.kinds[sites.offers[self.chosen].kind].charge.clone();
        for &kind in &self.kinds {
            amounts::combine(&mut charge, &sites.kinds[kind].charge, Quantity::max);
        }
        charge
    }
}

impl<'b> Brief<'b> {
    pub(crate) fn can_buy(&self, offer: usize) -> bool {
        let offer = &self.sites.offers[offer];
        amounts::fits(self.used, &offer.room)
            && amounts::fits(&self.sites.kinds[offer.kind].charge, self.spendable)
    }

    /// Whether every offer of `kind` that the listing spans would do. Unavailable ones are held to
    /// the same standard, since they may come back before the launch.
    fn suits(&self, listing: &Listing, kind: usize) -> bool {
        listing.offers_of(self.sites, kind).all(|row| {
            let offer = &self.sites.offers[row];
            let would_come_first = row < listing.chosen && offer.choice.offering.available;
            self.allowed.contains(row) && self.can_buy(row) && !would_come_first
        })
    }

    /// The offers for sale under the same template, from the chosen one on.
    fn dearer(&self, chosen: usize) -> impl Iterator<Item = usize> + use<'b> {
        let (offers, template) = (&self.sites.offers, self.sites.offers[chosen].template);
        let from_chosen = self.allowed.offers_from(chosen).iter().copied();
        from_chosen.take_while(move |&offer| offers[offer].template == template)
    }

    /// The chosen type alone, over as many values of each axis as it can have.
    pub(crate) fn widest_around(&self, chosen: usize) -> Listing {
        let (offer, axes) = (&self.sites.offers[chosen], &self.sites.template_of(chosen).axes);
        let only = axes.iter().zip(&offer.position);
        let only = only.map(|(axis, &own)| (0..axis.values.len()).map(|at| at == own).collect());
        let mut listing = Listing { chosen, kinds: vec![offer.kind], axes: only.collect() };
        for (at, (axis, &own)) in axes.iter().zip(&offer.position).enumerate() {
            for value in (0..axis.values.len()).filter(|&value| value != own) {
                listing.axes[at][value] = true;
                let has_value = |other: usize| self.sites.offers[other].position[at] == value;
                listing.axes[at][value] =
                    self.suits(&listing, offer.kind) && self.dearer(chosen).any(has_value);
            }
            // "Absent, or one of these" has no spelling, short of no requirement at all.
            if listing.axes[at].contains(&false) {
                for (value, is_listed) in axis.values.iter().zip(&mut listing.axes[at]) {
                    *is_listed &= value.is_some() == axis.values[own].is_some();
                }
            }
        }
        listing
    }

    /// The types that could join `listing`, cheapest first.
    fn candidates(&self, listing: &Listing) -> impl Iterator<Item = usize> {
        let mut seen = FixedBitSet::with_capacity(self.sites.kinds.len());
        seen.extend(listing.kinds.iter().copied());
        let spanned = self.dearer(listing.chosen).filter(|&offer| listing.spans(self.sites, offer));
        let kinds = spanned.map(|offer| self.sites.offers[offer].kind);
        kinds.filter(move |&kind| !seen.put(kind) && self.suits(listing, kind))
    }

    /// The shortest listing that starts with `chosen` and meets `minValues`, or the key that fails.
    pub(crate) fn shortest(&self, chosen: usize) -> Result<Listing, &'b str> {
        let sites = self.sites;
        let mut listing = self.widest_around(chosen);
        for (key, least) in &sites.template_of(chosen).min_values {
            let value = |offer: usize| {
                sites.label(offer, key).filter(|_| sites.offers[offer].is_for_sale())
            };
            let mut values: BTreeSet<_> = listing.offers(sites).filter_map(value).collect();
            let so_far = listing.clone();
            let mut candidates = self.candidates(&so_far);
            while values.len() < *least {
                let (kind, before) = (candidates.next().ok_or(key.as_str())?, values.len());
                values.extend(so_far.offers_of(sites, kind).filter_map(value));
                if values.len() > before {
                    listing.kinds.push(kind);
                }
            }
        }
        Ok(listing)
    }

    /// Adds the cheapest further types.
    pub(crate) fn lengthen(&self, listing: &mut Listing) {
        let wanted = MOST_TYPES.saturating_sub(listing.kinds.len());
        let further: Vec<_> = self.candidates(listing).take(wanted).collect();
        listing.kinds.extend(further);
    }
}
