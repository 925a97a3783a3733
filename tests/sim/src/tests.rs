//! The simulation repeats itself.

use std::{io, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;

use crate::{Ingredient::*, Recipe, Run};

/// Keeps a trace.
#[derive(Clone, Default)]
struct Kept(Arc<Mutex<Vec<u8>>>);

impl io::Write for Kept {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn one_seed_gives_one_trace_and_another_seed_another() {
    let trace = |seed, minutes| {
        let (kept, mut run) = (Kept::default(), Run::new(seed));
        run.recipe = Recipe(
            [Kills, ApiErrors, WatchFaults, CloudErrors, TemplateEdits, Deletions, PodBudgets]
                .into(),
        );
        run.trace = Some(Box::new(kept.clone()));
        run.limit = Some(Duration::from_mins(minutes));
        run.finish().unwrap();
        String::from_utf8(kept.0.lock().clone()).unwrap()
    };
    let (first, again) = thread::scope(|scope| {
        let again = scope.spawn(|| trace(1, 30));
        (trace(1, 30), again.join().unwrap())
    });
    let difference = first.lines().zip(again.lines()).find(|(one, other)| one != other);
    assert_eq!((difference, first.len()), (None, again.len()));
    for part in ["joiner Create nodeclaims/", "joiner cloud create", "joiner Evict pods/", "Kills"]
    {
        assert!(first.contains(part), "no {part:?} in the trace");
    }
    assert_ne!(first.lines().nth(100), trace(2, 2).lines().nth(100));
}
