//! The pods that are waiting to be packed, and the choice of which to put on a node.

use std::collections::BTreeMap;

use crate::{
    amounts::{self, Amounts, CPU, MEMORY},
    demand::Class,
};

/// A waiting pod and its class.
pub(crate) type Item<'a> = (usize, &'a Class);

/// Pods on shelves by shape and rough size, so that a choice looks at one pod from each shelf
/// however many sizes there are.
pub(crate) struct Stock<'a> {
    /// Each from small to large.
    shelves: Vec<Vec<Item<'a>>>,
    total: Vec<i128>,
    len: usize,
}

/// Pods taken for one node, each with the shelf and the place that it came from.
pub(crate) struct Load<'a> {
    taken: Vec<(usize, usize, Item<'a>)>,
    pub(crate) used: Amounts,
}

impl<'a> Load<'a> {
    pub(crate) fn items(&self) -> impl ExactSizeIterator<Item = Item<'a>> {
        self.taken.iter().map(|&(.., item)| item)
    }
}

impl<'a> Stock<'a> {
    pub(crate) fn new(items: impl IntoIterator<Item = Item<'a>>, width: usize) -> Self {
        let mut shelves = BTreeMap::<_, Vec<_>>::new();
        let mut stock = Self { shelves: Vec::new(), total: vec![0; width], len: 0 };
        for item in items {
            let need = &item.1.need;
            let octave = |dimension: usize| (need[dimension] as f64 + 1.0).log2();
            let shape = ((octave(MEMORY) - octave(CPU)) * 1.5) as i32;
            let others: Vec<_> =
                need[MEMORY + 1..].iter().map(|amount| amount.checked_ilog2()).collect();
            shelves.entry((others, shape, (octave(CPU) / 2.0) as i32)).or_default().push(item);
            stock.count(item, 1);
        }
        stock.shelves = shelves.into_values().collect();
        for shelf in &mut stock.shelves {
            shelf.sort_by_key(|&(pod, class)| (&class.need, std::cmp::Reverse(pod)));
        }
        stock
    }

    fn count(&mut self, (_, class): Item, change: i8) {
        self.len = self.len.saturating_add_signed(change.into());
        for (total, &need) in self.total.iter_mut().zip(&class.need) {
            *total += i128::from(need) * i128::from(change);
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn total(&self) -> Vec<f64> {
        self.total.iter().map(|&total| total as f64).collect()
    }

    /// What all its pods need together.
    pub(crate) fn sum(&self) -> Amounts {
        self.total.iter().map(|&total| total.try_into().unwrap_or(i64::MAX)).collect()
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = Item<'a>> {
        self.shelves.iter().flatten().copied()
    }

    /// The shelf whose largest pod is the hardest to place, measured against `scale`.
    pub(crate) fn hardest(&self, scale: &[i64]) -> Option<(usize, &'a Class)> {
        let tops =
            self.shelves.iter().enumerate().filter_map(|(at, shelf)| Some((at, shelf.last()?.1)));
        let ease = |class: &Class| amounts::copies(class.need.iter().map(|&n| n as f64), scale);
        tops.min_by(|a, b| ease(a.1).total_cmp(&ease(b.1)))
    }

    /// Removes the largest pod of a shelf, and those like it.
    pub(crate) fn discard_top(&mut self, shelf: usize) -> Vec<Item<'a>> {
        let pods = &mut self.shelves[shelf];
        let largest = pods.last().map(|&(_, class)| &class.need);
        let removed =
            pods.split_off(pods.partition_point(|(_, class)| Some(&class.need) < largest));
        removed.iter().for_each(|&item| self.count(item, -1));
        removed
    }

    /// Takes pods until no more fit in `room`, beginning with the largest on the shelf `first`.
    ///
    /// Each next pod is the one that points most nearly the way of the room that is left, which
    /// uses up all resources together. Larger pods are favoured, so that small ones remain to fill
    /// gaps.
    pub(crate) fn take(&mut self, room: &[i64], first: Option<usize>) -> Load<'a> {
        let mut load = Load { taken: Vec::new(), used: vec![0; room.len()] };
        let mut free = room.to_vec();
        let weights = self.weights(room);
        let mut usable: Vec<_> =
            (0..self.shelves.len()).map(|at| (at, self.shelves[at].len())).collect();
        let mut next =
            first.and_then(|shelf| Some((shelf, self.shelves[shelf].len().checked_sub(1)?)));
        while let Some((shelf, at)) =
            next.take().or_else(|| self.best(&mut usable, &free, &weights))
        {
            let item = self.shelves[shelf].remove(at);
            self.count(item, -1);
            amounts::subtract(&mut free, &item.1.need);
            amounts::add(&mut load.used, &item.1.need);
            load.taken.push((shelf, at, item));
        }
        load
    }

    /// Scales each resource to the node's size, and plays down those that will not run out.
    fn weights(&self, room: &[i64]) -> Vec<f64> {
        let per_unit = |&room: &i64| if room > 0 { 1.0 / room as f64 } else { 0.0 };
        let nodes = || {
            room.iter().map(per_unit).zip(&self.total).map(|(unit, &all)| (unit, unit * all as f64))
        };
        let most = nodes().map(|(_, nodes)| nodes).fold(f64::MIN_POSITIVE, f64::max);
        nodes().map(|(unit, nodes)| unit * unit * (nodes / most).powi(2)).collect()
    }

    /// `usable` holds the shelves that are still worth a look, and how far up each.
    fn best(
        &self,
        usable: &mut Vec<(usize, usize)>,
        free: &[i64],
        weights: &[f64],
    ) -> Option<(usize, usize)> {
        let mut best = None;
        usable.retain_mut(|(shelf, end)| {
            let pods = &self.shelves[*shelf];
            let fits = |(_, class): &Item| amounts::fits(&class.need, free);
            *end = (*end).min(pods.len());
            if !pods[..*end].last().is_some_and(fits) {
                // Shelves are only nearly ordered in every resource, so this may miss a pod.
                *end = if pods.first().is_some_and(fits) {
                    pods[..*end].partition_point(fits).max(1)
                } else {
                    0
                };
            }
            let Some((_, class)) = pods[..*end].last().filter(|item| fits(item)) else {
                return false;
            };
            let (mut along, mut square) = (0.0, f64::MIN_POSITIVE);
            for ((&need, &free), weight) in class.need.iter().zip(free).zip(weights) {
                along += need as f64 * free as f64 * weight;
                square += need as f64 * need as f64 * weight;
            }
            let length = square.sqrt();
            let score = along / length * length.sqrt().sqrt().sqrt();
            if best.is_none_or(|(top, _)| score > top) {
                best = Some((score, (*shelf, *end - 1)));
            }
            true
        });
        best.map(|(_, place)| place)
    }

    /// Returns all but the first `kept` pods of the latest load.
    pub(crate) fn put_back(&mut self, load: &Load<'a>, kept: usize) {
        for &(shelf, at, item) in load.taken[kept..].iter().rev() {
            self.shelves[shelf].insert(at, item);
            self.count(item, 1);
        }
    }
}
