//! Interned sets of the rows of [`Sites`](crate::sites::Sites).

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    hash::{Hash, Hasher},
    rc::Rc,
};

use fixedbitset::FixedBitSet;

/// A set of rows. Equal sets are one object, so cloning and comparing cost nothing.
#[derive(Clone)]
pub(crate) struct Mask(Rc<Interned>);

struct Interned {
    id: usize,
    rows: FixedBitSet,
    for_sale: Rc<FixedBitSet>,
    offers: OnceCell<Vec<usize>>,
}

impl Mask {
    pub(crate) fn contains(&self, row: usize) -> bool {
        self.0.rows.contains(row)
    }

    pub(crate) fn rows(&self) -> &FixedBitSet {
        &self.0.rows
    }

    /// Its offers that can be bought now: template by template, cheapest first.
    pub(crate) fn offers(&self) -> &[usize] {
        self.0.offers.get_or_init(|| self.0.rows.intersection(&self.0.for_sale).collect())
    }

    pub(crate) fn offers_from(&self, first: usize) -> &[usize] {
        let offers = self.offers();
        &offers[offers.partition_point(|&offer| offer < first)..]
    }
}

impl PartialEq for Mask {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for Mask {}

impl Hash for Mask {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

/// Makes masks, and remembers their intersections.
pub(crate) struct Masks {
    for_sale: Rc<FixedBitSet>,
    by_rows: RefCell<HashMap<FixedBitSet, Mask>>,
    intersections: RefCell<HashMap<(usize, usize), Mask>>,
}

impl Masks {
    pub(crate) fn new(for_sale: FixedBitSet) -> Self {
        Self { for_sale: for_sale.into(), by_rows: <_>::default(), intersections: <_>::default() }
    }

    pub(crate) fn intern(&self, rows: FixedBitSet) -> Mask {
        let mut known = self.by_rows.borrow_mut();
        let id = known.len();
        let create = |rows: &FixedBitSet| {
            let (rows, for_sale) = (rows.clone(), self.for_sale.clone());
            Mask(Rc::new(Interned { id, rows, for_sale, offers: OnceCell::new() }))
        };
        known.entry(rows).or_insert_with_key(create).clone()
    }

    pub(crate) fn both(&self, a: &Mask, b: &Mask) -> Mask {
        if a == b {
            return a.clone();
        }
        let mut known = self.intersections.borrow_mut();
        known.entry((a.0.id, b.0.id)).or_insert_with(|| self.intern(a.rows() & b.rows())).clone()
    }
}
