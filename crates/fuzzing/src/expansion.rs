//! Variables and cache keys. Each line is `KEY=value`, `KEY:raw value`, or else a cache key.

use std::collections::BTreeMap;

use serde_json::json;
use spotrunner_job::{Assignment, Budget, Job, Variable, Variables, lexical_path::rooted};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let (mut list, mut keys) = (Vec::new(), Vec::new());
    for line in text.lines() {
        match (line.split_once('='), line.split_once(':')) {
            (Some((key, value)), _) => list.push(Variable::public(key, value)),
            (_, Some((key, value))) => list.push(Variable::literal(key, value)),
            _ => keys.push(line),
        }
    }
    check_variables(&list, input.len());
    check_keys(&list, &keys);
}

fn check_variables(list: &[Variable], size: usize) {
    let Ok(variables) = Variables::resolve(list.to_vec(), "", &mut Budget::for_text_of(size)) else { return };
    let written: BTreeMap<_, _> = list.iter().map(|it| (it.key.as_str(), it.value.expose())).collect();
    let mut budget = Budget::for_text_of(size);
    for (before, after) in list.iter().zip(variables.definitions()) {
        let (text, value) = (before.value.expose(), after.value.expose());
        if before.raw {
            assert_eq!(value, text);
        } else {
            assert_eq!(value, expanded_letter_by_letter(text, &written));
            budget.spend(value.len()).expect("what was resolved is within the budget");
        }
        assert_eq!(variables.expand(&text.replace('$', "$$")), text);
        if variables.expanded_length(text) < 1 << 16 {
            assert_eq!(variables.expand(text).len(), variables.expanded_length(text));
        }
    }
}

fn expanded_letter_by_letter(text: &str, values: &BTreeMap<&str, &str>) -> String {
    let (mut result, mut letters) = (String::new(), text.chars().peekable());
    while let Some(letter) = letters.next() {
        if letter != '$' {
            result.push(letter);
            continue;
        }
        let name: String = if letters.next_if_eq(&'{').is_some() {
            let closes = letters.clone().any(|letter| letter == '}');
            if closes { letters.by_ref().take_while(|letter| *letter != '}').collect() } else { String::new() }
        } else if let Some(special) = letters.next_if(|letter| "*#$@!?-0123456789".contains(*letter)) {
            special.into()
        } else {
            let name = std::iter::from_fn(|| letters.next_if(|it| it.is_ascii_alphanumeric() || *it == '_'));
            Some(name.collect::<String>()).filter(|name| !name.is_empty()).unwrap_or("$".into())
        };
        result += if name == "$" { "$" } else { values.get(name.as_str()).unwrap_or(&"") };
    }
    result
}

fn check_keys(variables: &[Variable], keys: &[&str]) {
    let Some((key, fallbacks)) = keys.split_first() else { return };
    let payload = json!({"variables": variables, "cache": [{"key": key, "fallback_keys": fallbacks, "paths": ["p"]}]});
    let assignment = Assignment { payload: payload.to_string().into(), ..Assignment::default() };
    let Ok(job) = Job::new(&assignment) else { return };
    let objects = job.cache_keys();
    assert!(objects.values().filter(|saves| **saves).count() <= 1, "only its own key may be saved");
    let written: Vec<_> = keys.iter().map(|key| cleaned_to_a_fixed_point(&job.variables.expand(key))).collect();
    for object in objects.keys() {
        assert!(object.len() <= 4096 && !object.contains('\\'), "{object:?}");
        assert!(object.split('/').all(|part| !matches!(part, "" | "." | "..")), "{object:?} leaves its project");
        assert!(!object.ends_with("-protected") || written.contains(object), "a variable reached {object:?}");
    }
    if !written[0].is_empty() {
        assert!(written.iter().all(|key| key.is_empty() || objects.contains_key(key)), "{written:?} in {objects:?}");
    }
}

fn cleaned_to_a_fixed_point(key: &str) -> String {
    let mut key = key.replace("%2f", "/").replace("%2F", "/").replace("%2e", ".").replace("%2E", ".");
    loop {
        let cleaner = rooted(&key.replace('\\', "/"))[1..].trim_end().to_owned();
        if cleaner == key {
            return key;
        }
        key = cleaner;
    }
}
