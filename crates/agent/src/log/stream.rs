//! One source of output on its way to the spool.

use std::sync::Arc;

use chrono::Utc;
use encoding_rs::{Decoder, UTF_8};

use super::{Masks, Source, Spool, secret_mask::SecretMask, token_mask::TokenMask};

/// A longer unfinished line is sent on, to be continued.
const LONGEST_HELD_LINE: usize = 8 * 1024;

pub struct Stream {
    spool: Arc<Spool>,
    masks: Arc<Masks>,
    secrets: SecretMask,
    tokens: TokenMask,
    decoder: Decoder,
    origin: String,
    /// Put before each line, after masking so that it cannot split a secret.
    label: String,
    mid_line: bool,
    unfinished: String,
    continues: bool,
}

impl Stream {
    pub(super) fn new(spool: Arc<Spool>, masks: Arc<Masks>, source: Source, kind: char) -> Self {
        Self {
            spool,
            masks,
            secrets: SecretMask::default(),
            tokens: TokenMask::default(),
            decoder: UTF_8.new_decoder_without_bom_handling(),
            label: String::new(),
            mid_line: false,
            origin: format!("{:02x}{kind}", source as u8),
            unfinished: String::new(),
            continues: false,
        }
    }

    pub fn write(&mut self, bytes: &[u8]) {
        self.pass(bytes, false);
    }

    /// For output that is not shown, but may hold the start of a secret.
    pub fn skip(&mut self, bytes: &[u8]) {
        self.tokens.mask(&self.masks.tokens, self.secrets.mask(&self.masks.secrets, bytes, false));
    }

    pub fn label_lines(&mut self, label: &str) {
        self.label = label.into();
    }

    /// Sends on all that was held back.
    pub(super) fn flush(&mut self) {
        self.pass(&[], true);
        self.decoder = UTF_8.new_decoder_without_bom_handling();
    }

    fn pass(&mut self, bytes: &[u8], last: bool) {
        if self.spool.is_full() {
            return;
        }
        let bytes = self.secrets.mask(&self.masks.secrets, bytes, last);
        let bytes = self.tokens.mask(&self.masks.tokens, bytes);
        // One bad byte becomes the three of U+FFFD, and the decoder may hold three from before.
        let mut text = String::with_capacity(3 * (bytes.len() + 4));
        let _ = self.decoder.decode_to_string(&bytes, &mut text, last);
        if !self.label.is_empty() {
            let labelled = |piece: &str| {
                let continues = std::mem::replace(&mut self.mid_line, !piece.ends_with('\n'));
                format!("{}{piece}", if continues { "" } else { &self.label })
            };
            text = text.split_inclusive('\n').map(labelled).collect();
        }
        let text = if self.spool.is_stamped() { self.stamp(&text, last) } else { text };
        self.spool.append(&text);
    }

    fn stamp(&mut self, text: &str, last: bool) -> String {
        let prefix = format!("{} {}", Utc::now().format("%Y-%m-%dT%H:%M:%S%.6fZ"), self.origin);
        let mut stamped = String::new();
        let mut send = |stream: &mut Self, ends_line: bool| {
            stamped.extend([prefix.as_str(), if stream.continues { "+" } else { " " }, &stream.unfinished]);
            stamped.push_str(if ends_line { "" } else { "\n" });
            stream.unfinished.clear();
            stream.continues = !ends_line;
        };
        for piece in text.split_inclusive('\n') {
            self.unfinished.push_str(piece);
            let ends_line = piece.ends_with('\n');
            // A progress bar redraws itself with `\r`, and must be seen before its line ends.
            if ends_line || piece.contains('\r') || self.unfinished.len() > LONGEST_HELD_LINE {
                send(self, ends_line);
            }
        }
        if last && !self.unfinished.is_empty() {
            send(self, false);
        }
        stamped
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_stamped_whole_and_continued_after_a_carriage_return() {
        let spool = Arc::new(Spool::new(&std::env::temp_dir(), 1 << 20, 0, true));
        let mut stream = Stream::new(spool.clone(), Arc::default(), Source::Script, 'E');
        for write in [&b"one\ntw"[..], b"o \xe2\x82", b"\xac \xff\n10%\r", b"done\nopen"] {
            stream.write(write);
        }
        drop(stream);
        let log = String::from_utf8(spool.read(0, 1000).unwrap()).unwrap();
        let lines: Vec<_> = log.split_terminator('\n').map(|line| line.split_at(27)).collect();
        assert!(lines.iter().all(|(time, _)| chrono::DateTime::parse_from_rfc3339(time).is_ok()), "{log}");
        let texts: Vec<_> = lines.iter().map(|(_, text)| *text).collect();
        assert_eq!(texts, [" 01E one", " 01E two € \u{fffd}", " 01E 10%\r", " 01E+done", " 01E open"]);
    }
}
