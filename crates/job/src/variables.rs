//! A job's variables, and the runner's one pass of expansion over them.

use std::{borrow::Cow, collections::HashMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{Budget, OverBudget, Refusal, Secret, parse_duration, quoted};

/// Linux refuses to start a program with a longer variable.
pub const LONGEST_VARIABLE: usize = 128 * 1024 - 2;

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

    pub fn fits_an_environment(&self) -> bool {
        !self.key.is_empty() && !self.key.contains(['=', '\0'])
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
    pub fn resolve(list: Vec<Variable>, temp_dir: &str, budget: &mut Budget) -> Result<Self, Refusal> {
        let refuse = |over: OverBudget, key: &str| over.at(format_args!("the variable {}", quoted(key)));
        let mut winners = HashMap::new();
        for (index, variable) in list.iter().enumerate() {
            let path = variable.file.then(|| format!("{temp_dir}/{}", variable.key));
            budget.spend(path.as_ref().map_or(0, String::len)).map_err(|over| refuse(over, &variable.key))?;
            winners.insert(variable.key.clone(), (index, path));
        }
        let (mut variables, mut expanded) = (Self { list, winners }, Vec::new());
        for (index, variable) in variables.list.iter().enumerate().filter(|(_, variable)| !variable.raw) {
            let text = variable.value.expose();
            budget.spend(variables.expanded_length(text)).map_err(|over| refuse(over, &variable.key))?;
            expanded.push((index, variables.expand(text)));
        }
        for (index, value) in expanded {
            variables.list[index].value = value.into();
        }
        Ok(variables)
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
        if text.is_empty() {
            return Ok(None);
        }
        parse_duration(text).map(|span| Some(span).filter(|span| !span.is_zero())).ok_or(text)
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
        let fitting = self.in_force().filter(|variable| variable.fits_an_environment());
        fitting.map(|it| (it.key.clone(), self.get(&it.key).replace('\0', ""))).collect()
    }

    /// Replaces `$NAME` and `${NAME}`, and `$$` by `$`. Unknown names and the shell's special ones give nothing.
    ///
    /// It has no limit of its own: `limits.rs` pays beforehand for each text of a job that gets here.
    pub fn expand(&self, text: &str) -> String {
        pieces(text).flat_map(|(plain, name)| [plain, name.map_or("", |name| self.get(name))]).collect()
    }

    /// Takes time for `text` alone, however long the result.
    pub fn expanded_length(&self, text: &str) -> usize {
        let lengths = pieces(text).map(|(plain, name)| plain.len() + name.map_or(0, |name| self.get(name).len()));
        lengths.fold(0, usize::saturating_add)
    }
}

/// As [`Variables::expand`], for values that `lookup` works out. Pays for `text` and for each value.
pub fn expand_with<'a>(
    text: &str,
    budget: &mut Budget,
    lookup: impl Fn(&str, &mut Budget) -> Result<Cow<'a, str>, OverBudget>,
) -> Result<String, OverBudget> {
    budget.spend(text.len())?;
    let mut result = String::new();
    for (plain, name) in pieces(text) {
        let value = name.map_or(Ok("".into()), |name| lookup(name, budget))?;
        budget.spend(value.len())?;
        result.extend([plain, &value]);
    }
    Ok(result)
}

/// Each run of plain text, and the name in the reference that ends it.
fn pieces(text: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    pieces_by(text, |rest| rest.find('}'))
}

fn pieces_by(
    text: &str,
    mut find_end: impl FnMut(&str) -> Option<usize>,
) -> impl Iterator<Item = (&str, Option<&str>)> {
    // Without this, each `${` that never closes would search all the rest.
    let unclosed = text.len() - text.rfind('}').map_or(0, |last| last + 1);
    let mut rest = text;
    std::iter::from_fn(move || {
        let Some((before, after)) = rest.split_once('$') else {
            return Some((std::mem::take(&mut rest), None)).filter(|(plain, _)| !plain.is_empty());
        };
        let (name, length) = match after.as_bytes().first() {
            Some(b'{') if after.len() <= unclosed => ("", 1),
            Some(b'{') => find_end(after).map_or(("", 1), |end| (&after[1..end], end + 1)),
            Some(b'*' | b'#' | b'$' | b'@' | b'!' | b'?' | b'-' | b'0'..=b'9') => (&after[..1], 1),
            _ => {
                let length = after.bytes().take_while(|byte| is_name_byte(*byte)).count();
                (if length == 0 { "$" } else { &after[..length] }, length)
            }
        };
        let piece = if name == "$" { (&rest[..=before.len()], None) } else { (before, Some(name)) };
        rest = &after[length..];
        Some(piece)
    })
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
        resolve_list(pairs.iter().map(|(key, value)| Variable::public(key, value)).collect()).unwrap()
    }

    fn resolve_list(list: Vec<Variable>) -> Result<Variables, Refusal> {
        Variables::resolve(list, "/t", &mut Budget::for_text_of(0))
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
            ("${A}${A${", "aA"),
        ] {
            assert_eq!(variables.expand(text), expected, "{text}");
            assert_eq!(variables.expanded_length(text), expected.len(), "{text}");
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
        let variables = resolve_list(vec![file, Variable::public("A", "$F"), Variable::literal("R", "$A")]).unwrap();
        assert_eq!([variables.get("A"), variables.content("F"), variables.get("R")], ["/t/F", "in $F", "$A"]);
    }

    #[test]
    fn runaway_expansion_is_refused() {
        let list = vec![Variable::literal("A", "x".repeat(1 << 20)), Variable::public("B", "$A".repeat(100_000))];
        assert!(resolve_list(list).unwrap_err().message.contains("expansion budget at the variable B"));
    }

    #[test]
    fn open_braces_do_not_each_search_the_rest() {
        for text in ["${".repeat(1000), "${".repeat(500) + "}" + &"${".repeat(500)] {
            let mut searched = 0;
            let find_end = |rest: &str| {
                searched += rest.find('}').unwrap_or(rest.len());
                rest.find('}')
            };
            pieces_by(&text, find_end).for_each(drop);
            assert!(searched <= text.len(), "{searched}");
        }
    }

    #[test]
    fn durations_need_a_unit_and_a_positive_sign() {
        let variables = resolve(&[("A", "1h30m"), ("B", "90"), ("C", "-1s")]);
        assert_eq!(variables.duration("A"), Ok(Some(Duration::from_secs(5400))));
        assert_eq!([variables.duration("B"), variables.duration("C")], [Err("90"), Err("-1s")]);
        assert_eq!(variables.duration("D"), Ok(None));
    }
}
