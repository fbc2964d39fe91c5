//! Keeps a job's secrets out of the messages about it.
//!
//! A message never quotes a variable's value or anything expanded. It quotes what the author wrote, unchanged,
//! through [`quoted`]. So a secret can be in it only as it stands, and that is what a [`Redactor`] finds.

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use crate::Refusal;

const MARK: &str = "[MASKED]";
const LONGEST_QUOTE: usize = 1000;
/// A secret is known by this much of its start, so that a long one costs no more.
const SOUGHT_BYTES: usize = 32;

/// Whole or not at all, since cutting or escaping it could hide a secret in it from the [`Redactor`].
pub fn quoted(written: &str) -> &str {
    if is_quotable(written) { written } else { "(not shown)" }
}

pub fn is_quotable(text: &str) -> bool {
    text.len() <= LONGEST_QUOTE && !text.contains(char::is_control)
}

pub struct Redactor {
    starts: AhoCorasick,
    /// Of the longest secret with each start.
    lengths: Vec<usize>,
}

impl Redactor {
    pub fn new<'a>(secrets: impl Iterator<Item = &'a str>) -> Self {
        let secrets = secrets.map(str::trim).filter(|secret| !secret.is_empty()).map(str::as_bytes);
        let start = |secret: &[u8]| secret[..secret.len().min(SOUGHT_BYTES)].to_ascii_lowercase();
        let mut secrets: Vec<_> = secrets.map(|secret| (start(secret), secret.len())).collect();
        secrets.sort_unstable_by(|left, right| right.cmp(left));
        secrets.dedup_by(|next, longest| next.0 == longest.0);
        let starts = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::NoncontiguousNFA))
            .ascii_case_insensitive(true)
            .build(secrets.iter().map(|(start, _)| start))
            .expect("a payload has too few values to reach the searcher's limits");
        Self { starts, lengths: secrets.into_iter().map(|(_, length)| length).collect() }
    }

    pub fn finds_in(&self, text: &str) -> bool {
        self.starts.is_match(text)
    }

    /// Secrets that overlap or touch become one mark.
    pub fn mask(&self, text: &str) -> String {
        let mut hidden_until = vec![0; text.len()];
        for found in self.starts.find_overlapping_iter(text) {
            let end = &mut hidden_until[found.start()];
            *end = (found.start() + self.lengths[found.pattern()]).max(*end);
        }
        let (mut shown, mut end, mut after_mark) = (String::new(), 0, false);
        for (at, letter) in text.char_indices() {
            end = hidden_until[at].max(end);
            match (at < end, after_mark) {
                (false, _) => shown.push(letter),
                (true, false) => shown.push_str(MARK),
                (true, true) => {}
            }
            after_mark = at < end;
        }
        shown
    }

    pub fn mask_refusal(&self, refusal: Refusal) -> Refusal {
        Refusal { message: self.mask(&refusal.message), ..refusal }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_found_in_any_case_and_when_they_overlap() {
        let long = "0123456789".repeat(5);
        let redactor = Redactor::new(["Hunter2\n", "r2-horsé", " ", &long, &long[..40]].into_iter());
        assert_eq!(redactor.mask("a hunter2-horsé, HUNTER2!"), "a [MASKED], [MASKED]!");
        assert_eq!(redactor.mask(&format!("<{}", &long[..35])), "<[MASKED]");
        assert_eq!(redactor.mask(&format!("<{long}>")), "<[MASKED]");
        assert!(redactor.finds_in("r.example/hunter2") && !redactor.finds_in("a hunter"));
    }
}
