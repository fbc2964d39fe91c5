//! Expands artifact and cache paths as a shell would inside double quotes, without running anything.

use std::env;

use spotrunner_job::{Budget, OverBudget, Refusal, quoted};

use super::shell_pattern::trim;

const DEEPEST_NESTING: usize = 16;
/// Linux takes 4 KiB, but a pattern may list many paths.
pub const LONGEST_PATH: usize = 32 * 1024;

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Has one budget for all that it expands, and pays for each byte that it searches, copies or compares.
pub struct Expander<'a> {
    lookup: Lookup<'a>,
    budget: Budget,
}

impl<'a> Expander<'a> {
    pub fn new(lookup: Lookup<'a>, written_bytes: usize) -> Self {
        Self { lookup, budget: Budget::for_text_of(written_bytes) }
    }

    pub fn of_environment(written_bytes: usize) -> Self {
        Self::new(&|name| env::var(name).ok(), written_bytes)
    }

    pub fn expand(&mut self, written: &str) -> Result<String, Refusal> {
        let path = self.text(written, 0).map_err(|over| over.at(format_args!("the path {}", quoted(written))))?;
        if path.len() > LONGEST_PATH {
            return Err(Refusal::configuration(format!(
                "the path {} comes to {} bytes, over the limit of 32 KiB. Shorten it, or the variables in it.",
                quoted(written),
                path.len()
            )));
        }
        Ok(path)
    }

    fn text(&mut self, text: &str, depth: usize) -> Result<String, OverBudget> {
        self.budget.spend(text.len())?;
        let (mut result, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('$') {
            if let Some(before) = before.strip_suffix('\\') {
                result.extend([before, "$"]);
                rest = after;
                continue;
            }
            let found = match name_length(after) {
                0 if after.starts_with('{') && depth < DEEPEST_NESTING => {
                    let end = closing_brace(after);
                    self.budget.spend(end.unwrap_or(after.len()))?;
                    end.map(|end| self.braced(&after[1..end], depth)).transpose()?.flatten().zip(end.map(|end| end + 1))
                }
                0 => None,
                length => Some((self.value(&after[..length])?.unwrap_or_default(), length)),
            };
            let (value, length) = found.unwrap_or(("$".into(), 0));
            result.extend([before, &value]);
            rest = &after[length..];
        }
        Ok(result + rest)
    }

    fn value(&mut self, name: &str) -> Result<Option<String>, OverBudget> {
        let value = (self.lookup)(name);
        self.budget.spend(value.as_ref().map_or(0, String::len))?;
        Ok(value)
    }

    /// What is between `${` and `}`. `None` for a form that is not known, which then stays as written.
    fn braced(&mut self, inner: &str, depth: usize) -> Result<Option<String>, OverBudget> {
        if let Some(name) = inner.strip_prefix('#') {
            return Ok(Some(self.value(name)?.unwrap_or_default().chars().count().to_string()));
        }
        let (name, rest) = inner.split_at(name_length(inner));
        let operators = [":-", ":=", ":+", "##", "%%", "//", "^^", ",,", "-", "=", "+", "#", "%", "/", ":"];
        let operator = operators.into_iter().find(|it| rest.starts_with(it)).or(rest.is_empty().then_some(""));
        let Some(operator) = operator else { return Ok(None) };
        let (set, word) = (self.value(name)?, self.text(&rest[operator.len()..], depth + 1)?);
        let counts_as_set = set.as_ref().is_some_and(|value| !value.is_empty() || !operator.starts_with(':'));
        let value = set.unwrap_or_default();
        Ok(Some(match operator {
            "" => value,
            ":-" | ":=" | "-" | "=" if counts_as_set => value,
            ":-" | ":=" | "-" | "=" => word,
            ":+" | "+" if counts_as_set => word,
            ":+" | "+" => String::new(),
            "^^" => value.to_uppercase(),
            ",," => value.to_lowercase(),
            "/" => self.replace(&value, &word, 1)?,
            "//" => self.replace(&value, &word, usize::MAX)?,
            ":" => return Ok(substring(&value, &word)),
            _ => {
                // Each `[` may search the rest of the pattern for its end.
                self.budget.spend((value.len() + word.len()).saturating_mul(word.len()))?;
                trim(&value, &word, operator.starts_with('%'), operator.len() == 2).into()
            }
        }))
    }

    fn replace(&mut self, value: &str, word: &str, most: usize) -> Result<String, OverBudget> {
        let escaped = word.strip_prefix("\\/").map(|rest| ("/", rest.strip_prefix('/').unwrap_or(rest)));
        let (from, to) = escaped.or(word.split_once('/')).unwrap_or((word, ""));
        let count = if from.is_empty() { 0 } else { value.matches(from).take(most).count() };
        self.budget.spend(count.saturating_mul(to.len()))?;
        Ok(value.replacen(from, to, count))
    }
}

fn name_length(text: &str) -> usize {
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count()
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 0;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}

fn substring(value: &str, range: &str) -> Option<String> {
    let count = value.chars().count();
    let (start, length) = range.split_once(':').map_or((range, None), |(start, length)| (start, Some(length)));
    let from_either_end = |at: isize| if at < 0 { count.saturating_add_signed(at) } else { at.unsigned_abs() };
    let start = from_either_end(start.trim().parse().ok()?);
    let length = match length.map(|length| length.trim().parse::<isize>()).transpose().ok()? {
        Some(end @ ..0) => from_either_end(end).saturating_sub(start),
        length => length.map_or(count, isize::unsigned_abs),
    };
    Some(value.chars().skip(start).take(length).collect())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn agrees_with_bash() {
        let text = "$A/${A}x ${NONE:-$A} ${EMPTY:-d} ${EMPTY-d} ${A:+y}${NONE:+y} ${NONE:-${EMPTY:-z}} ${#A} ${A:2:3} \
            ${A: -2} ${A#*/} ${A##*/} ${A%.*} ${A%%.*} ${A/b/B} ${A//./_} ${A//\\//-} ${A^^} \\$A 5$ *.{a,b} \
            ${A#?/[a-c]} ${A%%[!a-z]*} ${A%[]z]} ${A#[} ${A##*\\.} ${A#*} ${A##*} ${A%b*r*}";
        let variables = [("A", "a/b/c.tar.gz"), ("EMPTY", "")];
        let bash =
            Command::new("bash").args(["-c", &format!("printf %s \"{text}\"")]).envs(variables).output().unwrap();
        let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        assert_eq!(Expander::new(&lookup, 0).expand(text).unwrap(), String::from_utf8(bash.stdout).unwrap());
    }

    #[test]
    fn commands_stay_text() {
        let text = "$(date) `date` ${A@Q} ${open";
        assert_eq!(Expander::new(&|_| None, 0).expand(text).unwrap(), text);
    }

    #[test]
    fn work_and_length_are_bounded() {
        let lookup = |_: &str| Some("a".repeat(100_000));
        let expand = |text: &str| Expander::new(&lookup, text.len()).expand(text);
        let retried = format!("{}{}", "${A:x".repeat(40), "}".repeat(40));
        for text in ["${A//a/$A}", "${A#$A}", &"${#A}".repeat(100), &"${".repeat(10_000), &retried] {
            assert!(expand(text).unwrap_err().message.contains("expansion budget at the path"), "{text:.20}");
        }
        assert!(expand("$A").unwrap_err().message.contains("the path $A comes to 100000 bytes, over the limit"));
        assert_eq!(expand("${A%%a*}${A##*a}b").unwrap(), "b");
    }
}
