//! Spreads work over every core, with few items in memory at once.

use std::{sync::mpsc, thread};

use rayon::iter::{ParallelBridge, ParallelIterator};

pub fn count() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Hands `work`'s result for each item to `take`, in the items' order. Each thread has its own `state`.
pub fn map_in_order<T: Sync, S, R: Send>(
    items: &[T],
    state: impl Fn() -> anyhow::Result<S> + Sync,
    work: impl Fn(&mut S, &T) -> anyhow::Result<R> + Sync,
    mut take: impl FnMut(&T, R) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let (cores, state, work) = (count().min(items.len()), &state, &work);
    thread::scope(|scope| {
        let start = |core: usize| {
            let (results, receiver) = mpsc::sync_channel(2);
            scope.spawn(move || match state() {
                Ok(mut state) => {
                    items[core..].iter().step_by(cores).all(|item| results.send(work(&mut state, item)).is_ok())
                }
                Err(error) => results.send(Err(error)).is_ok(),
            });
            receiver
        };
        let receivers: Vec<_> = (0..cores).map(start).collect();
        items.iter().zip(receivers.iter().cycle()).try_for_each(|(item, results)| take(item, results.recv()??))
    })
}

/// Does `work` on each item that `produce` hands over, in any order. Handing over fails once any work has.
pub fn for_each<T: Send>(
    produce: impl FnOnce(&dyn Fn(T) -> anyhow::Result<()>) -> anyhow::Result<()>,
    work: impl Fn(T) -> anyhow::Result<()> + Sync,
) -> anyhow::Result<()> {
    let (sender, receiver) = mpsc::sync_channel(count());
    thread::scope(|scope| {
        let workers = scope.spawn(|| receiver.into_iter().par_bridge().try_for_each(&work));
        let produced = produce(&|item| sender.send(item).map_err(|_| anyhow::anyhow!("a worker has failed")));
        drop(sender);
        workers.join().expect("a worker panicked").and(produced)
    })
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    #[test]
    fn results_come_in_order_and_the_first_failure_ends_the_work() {
        let (items, mut taken) = ((0..1000).collect::<Vec<u32>>(), Vec::new());
        let double = |(): &mut (), item: &u32| {
            ensure!(*item != 700, "bad item");
            Ok(item * 2)
        };
        let take = |_: &u32, result| {
            taken.push(result);
            Ok(())
        };
        assert_eq!(map_in_order(&items, || Ok(()), double, take).unwrap_err().to_string(), "bad item");
        assert_eq!(taken, (0..1400).step_by(2).collect::<Vec<_>>());
    }

    #[test]
    fn a_failure_stops_an_endless_producer_and_is_the_error() {
        let work = |item: u64| {
            ensure!(item != 700, "bad item");
            Ok(())
        };
        assert_eq!(for_each(|give| (0..).try_for_each(give), work).unwrap_err().to_string(), "bad item");
    }
}
