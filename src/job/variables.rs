//! A job's variables, and the runner's one pass of expansion over them.

use std::{collections::HashMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Refusal, Secret};

/// Linux refuses to start a program with a longer variable.
pub const LONGEST_VARIABLE: usize = 128 * 1024 - 2;
/// One pass can square the size of the input, so the result is bounded. GitLab's own limits are far lower.
const MOST_EXPANDED_BYTES: usize = 32 * 1024 * 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Variable {
    pub key: String,
    pub value: Secret,
    /// Services see only these.
    pub public: bool,
    pub masked: bool,
    pub file: bool,
    pub raw: bool,
}

impl Variable {
    pub fn public(key: &str, value: impl ToString) -> Self {
        Self { key: key.into(), value: value.to_string().into(), public: true, ..Self::default() }
    }

    /// A variable whose value is taken as it stands.
    pub fn literal(key: &str, value: impl ToString) -> Self {
        Self { raw: true, ..Self::public(key, value) }
    }

    /// Whether a shell can hold it, and a file can be named after it.
    pub fn has_shell_name(&self) -> bool {
        !self.key.is_empty()
            && !self.key.starts_with(|c: char| c.is_ascii_digit())
            && self.key.bytes().all(is_name_byte)
    }
}

/// Definitions in order, where the last of a name wins.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    list: Vec<Variable>,
    /// The winning definition's place in `list`, and the path of its file if it has one.
    winners: HashMap<String, (usize, Option<String>)>,
}

impl Variables {
    /// Expands each value once, against the last unexpanded definition of each name.
    pub fn resolve(list: Vec<Variable>, temp_dir: &str) -> Result<Self, Refusal> {
        let place = |(index, variable): (usize, &Variable)| {
            (variable.key.clone(), (index, variable.file.then(|| format!("{temp_dir}/{}", variable.key))))
        };
        let unexpanded = Self { winners: list.iter().enumerate().map(place).collect(), list };
        let (mut list, mut total) = (unexpanded.list.clone(), 0);
        for variable in list.iter_mut().filter(|variable| !variable.raw) {
            variable.value = unexpanded.expand(variable.value.expose()).into();
            total += variable.value.expose().len();
            if total >= MOST_EXPANDED_BYTES {
                return Err(Refusal::configuration(format!(
                    "the job's variables pass 32 MiB once expanded, at {}. Shorten them, or set `expand: false`.",
                    variable.key
                )));
            }
        }
        Ok(Self { list, winners: unexpanded.winners })
    }

    /// What the environment holds: the path, for a file variable. Empty if there is no such variable.
    pub fn get(&self, key: &str) -> &str {
        match self.winners.get(key) {
            Some((_, Some(path))) => path,
            _ => self.content(key),
        }
    }

    /// The value itself, even of a file variable.
    pub fn content(&self, key: &str) -> &str {
        self.winners.get(key).map_or("", |(index, _)| self.list[*index].value.expose())
    }

    pub fn boolean(&self, key: &str) -> Option<bool> {
        parse_boolean(self.get(key))
    }

    /// `Err` holds text that is not a positive Go duration.
    pub fn duration(&self, key: &str) -> Result<Option<Duration>, &str> {
        let text = self.get(key).trim();
        if text.is_empty() || text == "0" {
            return Ok(None);
        }
        let nanoseconds = go_parse_duration::parse_duration(text).ok().and_then(|n| u64::try_from(n).ok());
        nanoseconds.map(|n| (n > 0).then(|| Duration::from_nanos(n))).ok_or(text)
    }

    /// Every definition, overridden ones too.
    pub fn definitions(&self) -> &[Variable] {
        &self.list
    }

    /// The winning definitions, in order.
    pub fn in_force(&self) -> impl Iterator<Item = &Variable> {
        self.list.iter().enumerate().filter(|(index, it)| self.winners[&it.key].0 == *index).map(|(_, it)| it)
    }

    /// The variables that a process's environment can hold.
    pub fn environment(&self) -> Vec<(String, String)> {
        let fits = |variable: &&Variable| !variable.key.is_empty() && !variable.key.contains(['=', '\0']);
        self.in_force().filter(fits).map(|it| (it.key.clone(), self.get(&it.key).replace('\0', ""))).collect()
    }

    /// Replaces `$NAME` and `${NAME}`, and `$$` by `$`. Unknown names and the shell's special ones give nothing.
    pub fn expand(&self, text: &str) -> String {
        let (mut result, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once('$')
            && result.len() < MOST_EXPANDED_BYTES
        {
            result.push_str(before);
            let (name, length) = match after.as_bytes().first() {
                Some(b'{') => after.find('}').map_or(("", 1), |end| (&after[1..end], end + 1)),
                Some(b'*' | b'#' | b'$' | b'@' | b'!' | b'?' | b'-' | b'0'..=b'9') => (&after[..1], 1),
                _ => {
                    let length = after.bytes().take_while(|byte| is_name_byte(*byte)).count();
                    (if length == 0 { "$" } else { &after[..length] }, length)
                }
            };
            result.push_str(if name == "$" { "$" } else { self.get(name) });
            rest = &after[length..];
        }
        result + rest
    }
}

pub fn parse_boolean(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
        _ => None,
    }
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(pairs: &[(&str, &str)]) -> Variables {
        Variables::resolve(pairs.iter().map(|(key, value)| Variable::public(key, value)).collect(), "/t").unwrap()
    }

    #[test]
    fn expansion_knows_only_plain_names() {
        let variables = resolve(&[("A", "a"), ("AB", "ab")]);
        for (text, expected) in [
            ("$A ${A}B $AB $A-$A", "a aB ab a-a"),
            ("$$A $$$A", "$A $a"),
            ("[$NONE$1$@$*$#$?$!${A:-b}${}]", "[]"),
            ("$12 100$ $ $(x) $é", "2 100$ $ $(x) $é"),
            ("${A", "A"),
        ] {
            assert_eq!(variables.expand(text), expected, "{text}");
        }
    }

    #[test]
    fn one_pass_uses_the_last_unexpanded_definition() {
        let variables = resolve(&[("A", "$B"), ("B", "old"), ("B", "$C"), ("C", "c"), ("SELF", "x$SELF")]);
        assert_eq!([variables.get("A"), variables.get("B"), variables.get("SELF")], ["$C", "c", "xx$SELF"]);
    }

    #[test]
    fn a_reference_to_a_file_variable_is_its_path() {
        let file = Variable { file: true, ..Variable::public("F", "in $A") };
        let variables =
            Variables::resolve(vec![file, Variable::public("A", "$F"), Variable::literal("R", "$A")], "/t").unwrap();
        assert_eq!([variables.get("A"), variables.content("F"), variables.get("R")], ["/t/F", "in $F", "$A"]);
    }

    #[test]
    fn runaway_expansion_is_refused() {
        let list = vec![Variable::literal("A", "x".repeat(1 << 20)), Variable::public("B", "$A".repeat(100_000))];
        assert!(Variables::resolve(list, "/t").unwrap_err().message.contains("32 MiB"));
    }

    #[test]
    fn durations_need_a_unit_and_a_positive_sign() {
        let variables = resolve(&[("A", "1h30m"), ("B", "90"), ("C", "-1s")]);
        assert_eq!(variables.duration("A"), Ok(Some(Duration::from_secs(5400))));
        assert_eq!([variables.duration("B"), variables.duration("C")], [Err("90"), Err("-1s")]);
        assert_eq!(variables.duration("D"), Ok(None));
    }
}
