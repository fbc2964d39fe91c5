//! Hides known values however the output is split. Matches that overlap or touch become one mark.

use aho_corasick::{AhoCorasick, AhoCorasickKind};

pub const MARK: &[u8] = b"[MASKED]";

#[derive(Default)]
pub struct Secrets {
    sorted: Vec<Vec<u8>>,
    longest: usize,
    searcher: Option<AhoCorasick>,
}

/// One stream's progress.
#[derive(Default)]
pub struct SecretMask {
    /// Bytes that may yet turn out to begin a secret.
    held: Vec<u8>,
    /// How many of them belong to a secret that began earlier.
    covered: usize,
    after_mark: bool,
}

impl Secrets {
    pub fn new<'a>(values: impl Iterator<Item = &'a str>) -> Self {
        // A shell's `$(cat file)` drops the final newline, so the trimmed value is the one to find.
        let mut sorted: Vec<Vec<u8>> = values.map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect();
        sorted.sort();
        sorted.dedup();
        // The default for few secrets is a table with up to a kilobyte for each of their bytes.
        let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(&sorted);
        let searcher = searcher.expect("variables are far smaller than the searcher's limits");
        Self { longest: sorted.iter().map(Vec::len).max().unwrap_or(0), sorted, searcher: Some(searcher) }
    }

    /// How many of Docker's log entries, which are lines or 16 KiB of one, a secret can span.
    pub fn most_lines(&self) -> usize {
        let lines = |secret: &Vec<u8>| secret.split(|byte| *byte == b'\n').count() + secret.len().div_ceil(16 << 10);
        self.sorted.iter().map(lines).max().unwrap_or(0)
    }

    /// Where the longest tail of `bytes` begins that more output could complete to a secret.
    fn open_tail(&self, bytes: &[u8]) -> usize {
        let is_open = |tail: &[u8]| {
            let next = self.sorted.partition_point(|secret| secret.as_slice() <= tail);
            self.sorted.get(next).is_some_and(|secret| secret.starts_with(tail))
        };
        let earliest = bytes.len().saturating_sub(self.longest);
        (earliest..bytes.len()).find(|start| is_open(&bytes[*start..])).unwrap_or(bytes.len())
    }
}

impl SecretMask {
    pub fn mask(&mut self, secrets: &Secrets, bytes: &[u8], last: bool) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        let settled = if last { self.held.len() } else { secrets.open_tail(&self.held) };
        let matches = secrets.searcher.iter().flat_map(|searcher| searcher.find_overlapping_iter(&self.held));
        let mut spans: Vec<_> = matches.map(|it| (it.start(), it.end())).filter(|span| span.0 < settled).collect();
        spans.sort_unstable();

        let (mut shown, mut position) = (Vec::with_capacity(settled), self.covered);
        for (start, end) in spans {
            if start > position {
                shown.extend_from_slice(&self.held[position..start]);
                self.after_mark = false;
            }
            if !std::mem::replace(&mut self.after_mark, true) {
                shown.extend_from_slice(MARK);
            }
            position = position.max(end);
        }
        if position < settled {
            shown.extend_from_slice(&self.held[position..settled]);
            self.after_mark = false;
        }
        self.covered = position.saturating_sub(settled);
        self.held.drain(..settled);
        shown
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::seeded;

    #[test]
    fn a_large_secret_takes_memory_in_proportion() {
        let mut random = fastrand::Rng::with_seed(1);
        let secret: String = (0..100_000).map(|_| random.alphanumeric()).collect();
        let searcher = Secrets::new([secret.as_str()].into_iter()).searcher.unwrap();
        assert!(searcher.memory_usage() < 40 * secret.len(), "{}", searcher.memory_usage());
    }

    /// Marks every byte of every occurrence, with the whole text in view.
    fn masked_at_once(secrets: &[String], text: &str) -> String {
        let is_hidden = |at: usize| {
            secrets
                .iter()
                .any(|secret| (0..=at).any(|start| text[start..].starts_with(secret) && start + secret.len() > at))
        };
        let show = |at: usize| match (is_hidden(at), at > 0 && is_hidden(at - 1)) {
            (false, _) => &text[at..=at],
            (true, false) => "[MASKED]",
            (true, true) => "",
        };
        (0..text.len()).map(show).collect()
    }

    proptest! {
        #![proptest_config(seeded(2000))]
        #[test]
        fn any_split_gives_the_same_masking(values in vec("[ab]{1,6}", 0..4), writes in vec("[abc]{0,5}", 0..10)) {
            let (secrets, mut mask) = (Secrets::new(values.iter().map(String::as_str)), SecretMask::default());
            let mut shown: Vec<u8> = writes.iter().flat_map(|it| mask.mask(&secrets, it.as_bytes(), false)).collect();
            shown.extend(mask.mask(&secrets, b"", true));
            prop_assert_eq!(String::from_utf8(shown).unwrap(), masked_at_once(&values, &writes.concat()));
        }
    }

    #[test]
    fn only_what_could_begin_a_secret_is_held_back() {
        let (secrets, mut mask) = (Secrets::new(["hunter2\n"].into_iter()), SecretMask::default());
        assert_eq!(mask.mask(&secrets, b"a hunt", false), b"a ");
        assert_eq!(mask.mask(&secrets, b"er2", false), b"[MASKED]");
    }
}
