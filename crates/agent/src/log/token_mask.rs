//! Hides what follows a token's prefix or a secret URL parameter, though no one declared it.

use super::secret_mask::MARK;

const PARAMETERS: &str =
    "private_token authenticity_token rss_token x-amz-signature x-amz-credential x-amz-security-token x-goog-signature";
const PREFIXES: &str = "glpat- gloas- gldt- glrt- glrtr- glcbt- glptt- glft- glimt- glagent- glsoat- glffct- gltok- \
    _gitlab_session=";
const MOST_SERVER_PREFIXES: usize = 15;
const LONGEST_PREFIX: usize = 64;

#[derive(Default)]
pub struct TokenRules {
    prefixes: Vec<Vec<u8>>,
    /// By byte: whether a prefix or a parameter's name can end with it.
    endings: Vec<bool>,
}

#[derive(Clone, Copy)]
enum Hiding {
    Token,
    Parameter,
}

/// One stream's progress.
#[derive(Default)]
pub struct TokenMask {
    recent: Vec<u8>,
    hiding: Option<Hiding>,
    marked: bool,
}

impl TokenRules {
    pub fn new(from_server: &[String], all_defaults: bool) -> Self {
        let defaults = PREFIXES.split_whitespace().take(if all_defaults { usize::MAX } else { 1 });
        let prefixes = from_server.iter().map(|prefix| prefix.trim()).take(MOST_SERVER_PREFIXES).chain(defaults);
        let prefixes: Vec<Vec<u8>> = prefixes.filter(|prefix| !prefix.is_empty()).map(Into::into).collect();
        let ends = |byte| byte == b'=' || prefixes.iter().any(|prefix| prefix.ends_with(&[byte]));
        Self { endings: (0..=u8::MAX).map(ends).collect(), prefixes }
    }

    fn opened_by(&self, text: &[u8]) -> Option<Hiding> {
        let is_parameter = |name: &str| {
            let Some(start) = text.len().checked_sub(name.len() + 2) else { return false };
            matches!(text[start], b'?' | b'&') && text[start + 1..text.len() - 1].eq_ignore_ascii_case(name.as_bytes())
        };
        if text.ends_with(b"=") && PARAMETERS.split(' ').any(is_parameter) {
            return Some(Hiding::Parameter);
        }
        self.prefixes.iter().any(|prefix| text.ends_with(prefix)).then_some(Hiding::Token)
    }
}

impl Hiding {
    fn covers(self, byte: u8) -> bool {
        match self {
            Self::Token => byte.is_ascii_alphanumeric() || b"._=-".contains(&byte),
            Self::Parameter => !(byte.is_ascii_control() || b" ?&".contains(&byte)),
        }
    }
}

impl TokenMask {
    pub fn mask(&mut self, rules: &TokenRules, bytes: Vec<u8>) -> Vec<u8> {
        if rules.endings.is_empty() {
            return bytes;
        }
        let mut shown = std::mem::take(&mut self.recent);
        let already_shown = shown.len();
        for byte in bytes {
            if let Some(hiding) = self.hiding {
                if hiding.covers(byte) {
                    if !std::mem::replace(&mut self.marked, true) {
                        shown.extend_from_slice(MARK);
                    }
                    continue;
                }
                (self.hiding, self.marked) = (None, false);
            }
            shown.push(byte);
            if rules.endings[usize::from(byte)] {
                self.hiding = rules.opened_by(&shown);
            }
        }
        self.recent = shown[shown.len().saturating_sub(LONGEST_PREFIX)..].to_vec();
        shown.split_off(already_shown)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_and_parameters_are_hidden_at_every_write_size() {
        let text = "glpat-a.b_c=d-9! corp_X1 gldt- /a?Private_Token=s/e%c&page=2&rss_token=x\nprivate_token=kept";
        let expected = "glpat-[MASKED]! corp_[MASKED] gldt- /a?Private_Token=[MASKED]&page=2&rss_token=[MASKED]\n\
            private_token=kept";
        let rules = TokenRules::new(&["corp_".into()], true);
        for size in 1..=text.len() {
            let mut mask = TokenMask::default();
            let shown: Vec<u8> = text.as_bytes().chunks(size).flat_map(|it| mask.mask(&rules, it.into())).collect();
            assert_eq!(String::from_utf8(shown).unwrap(), expected, "in writes of {size}");
        }
    }
}
