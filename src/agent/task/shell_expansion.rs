//! Expands artifact and cache paths as a shell would inside double quotes, without running anything.

use std::env;

use globset::Glob;

const DEEPEST_NESTING: usize = 16;

pub fn expand_from_environment(text: &str) -> String {
    expand(text, &|name| env::var(name).ok(), 0)
}

type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn expand(text: &str, lookup: Lookup, depth: usize) -> String {
    let (mut result, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        if let Some(before) = before.strip_suffix('\\') {
            result.extend([before, "$"]);
            rest = after;
            continue;
        }
        let found = match (name_length(after), closing_brace(after)) {
            (0, Some(end)) if depth < DEEPEST_NESTING => braced(&after[1..end], lookup, depth).map(|it| (it, end + 1)),
            (0, _) => None,
            (length, _) => Some((lookup(&after[..length]).unwrap_or_default(), length)),
        };
        let (value, length) = found.unwrap_or(("$".into(), 0));
        result.extend([before, &value]);
        rest = &after[length..];
    }
    result + rest
}

fn name_length(text: &str) -> usize {
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count()
}

fn closing_brace(text: &str) -> Option<usize> {
    let mut open = 0;
    text.starts_with('{').then_some(())?;
    text.bytes().position(|byte| {
        open += i32::from(byte == b'{') - i32::from(byte == b'}');
        open == 0
    })
}

/// What is between `${` and `}`. `None` for a form that is not known, which then stays as written.
fn braced(inner: &str, lookup: Lookup, depth: usize) -> Option<String> {
    if let Some(name) = inner.strip_prefix('#') {
        return Some(lookup(name).unwrap_or_default().chars().count().to_string());
    }
    let (name, rest) = inner.split_at(name_length(inner));
    let operators = [":-", ":=", ":+", "##", "%%", "//", "^^", ",,", "-", "=", "+", "#", "%", "/", ":"];
    let operator = operators.into_iter().find(|it| rest.starts_with(it)).or(rest.is_empty().then_some(""))?;
    let (set, word) = (lookup(name), expand(&rest[operator.len()..], lookup, depth + 1));
    let counts_as_set = set.as_ref().is_some_and(|value| !value.is_empty() || !operator.starts_with(':'));
    let value = set.unwrap_or_default();
    Some(match operator {
        "" => value,
        ":-" | ":=" | "-" | "=" if counts_as_set => value,
        ":-" | ":=" | "-" | "=" => word,
        ":+" | "+" if counts_as_set => word,
        ":+" | "+" => String::new(),
        "^^" => value.to_uppercase(),
        ",," => value.to_lowercase(),
        "/" | "//" => {
            let (from, to) = word.split_once('/').unwrap_or((&word, ""));
            let escaped = word.strip_prefix("\\/").map(|rest| ("/", rest.strip_prefix('/').unwrap_or(rest)));
            let (from, to) = escaped.unwrap_or((from, to));
            value.replacen(
                from,
                to,
                if from.is_empty() {
                    0
                } else if operator == "/" {
                    1
                } else {
                    usize::MAX
                },
            )
        }
        ":" => substring(&value, &word)?,
        _ => trim(&value, operator, &word)?,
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

fn trim(value: &str, operator: &str, pattern: &str) -> Option<String> {
    let pattern = Glob::new(pattern).ok()?.compile_matcher();
    let splits = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let mut kept: Vec<_> = match operator {
        "#" | "##" => splits.filter(|(head, _)| pattern.is_match(head)).map(|(_, tail)| tail).collect(),
        _ => splits.filter(|(_, tail)| pattern.is_match(tail)).map(|(head, _)| head).collect(),
    };
    kept.sort_by_key(|text| text.len());
    Some(if operator.len() == 2 { kept.first() } else { kept.last() }.unwrap_or(&value).to_string())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn agrees_with_bash() {
        let text = "$A/${A}x ${NONE:-$A} ${EMPTY:-d} ${EMPTY-d} ${A:+y}${NONE:+y} ${NONE:-${EMPTY:-z}} ${#A} ${A:2:3} \
            ${A: -2} ${A#*/} ${A##*/} ${A%.*} ${A%%.*} ${A/b/B} ${A//./_} ${A//\\//-} ${A^^} \\$A 5$ *.{a,b}";
        let variables = [("A", "a/b/c.tar.gz"), ("EMPTY", "")];
        let bash =
            Command::new("bash").args(["-c", &format!("printf %s \"{text}\"")]).envs(variables).output().unwrap();
        let lookup = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        assert_eq!(expand(text, &lookup, 0), String::from_utf8(bash.stdout).unwrap());
    }

    #[test]
    fn commands_stay_text() {
        let text = "$(date) `date` ${A@Q} ${open";
        assert_eq!(expand(text, &|_| None, 0), text);
    }
}
