//! The paths of artifacts and caches. The lines are a path, an exclusion, and the values of `A` and `B`.

use std::{fs, path::Component};

use spotrunner_agent::task::{
    Selection,
    shell_expansion::{Expander, LONGEST_PATH},
};

pub fn check(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut lines = text.lines();
    let [path, exclude, a, b] = [(); 4].map(|()| lines.next().unwrap_or_default());
    let lookup = |name: &str| [("A", a), ("B", b)].iter().find(|(key, _)| *key == name).map(|it| it.1.to_owned());
    let expand = |text: &str| Expander::new(&lookup, text.len()).expand(text).ok();

    if let Some(expanded) = expand(path) {
        assert!(expanded.len() <= LONGEST_PATH);
        assert!(path.contains('$') || expanded == path);
    }
    assert!(expand(&path.replace('$', "\\$")).is_none_or(|escaped| escaped == path));
    if a.len() <= 12 && b.len() <= 8 && !b.contains(['[', '\\']) {
        let splits = || (0..=a.len()).filter_map(|at| a.split_at_checked(at));
        let tails: Vec<_> = splits().filter(|(head, _)| matches(b, head)).map(|(_, tail)| tail).collect();
        let heads: Vec<_> = splits().filter(|(_, tail)| matches(b, tail)).map(|(head, _)| head).collect();
        for (operator, kept) in [("#", tails.first()), ("##", tails.last()), ("%", heads.last()), ("%%", heads.first())]
        {
            assert_eq!(expand(&format!("${{A{operator}$B}}")).as_deref(), Some(*kept.unwrap_or(&a)), "{operator}");
        }
    }

    let folder = tempfile::tempdir().unwrap();
    let project = folder.path().join("project");
    fs::create_dir_all(project.join("d")).unwrap();
    ["a", "d/b.c", "../outside"].iter().for_each(|name| fs::write(project.join(name), "").unwrap());
    let selection = Selection { paths: vec![path.into()], exclude: vec![exclude.into()], untracked: false };
    for found in selection.find_with(&project, Expander::new(&lookup, input.len())).unwrap_or_default().keys() {
        assert!(found.components().all(|part| matches!(part, Component::Normal(_))), "{found:?}");
        assert!(project.join(found).exists(), "{found:?} is not in the project");
    }
}

/// For patterns of `*`, `?` and plain letters.
fn matches(pattern: &str, text: &str) -> bool {
    let (mut pattern_rest, mut text_rest) = (pattern.chars(), text.chars());
    match (pattern_rest.next(), text_rest.next()) {
        (Some('*'), letter) => {
            matches(pattern_rest.as_str(), text) || letter.is_some() && matches(pattern, text_rest.as_str())
        }
        (Some(wanted), Some(letter)) => {
            (wanted == '?' || wanted == letter) && matches(pattern_rest.as_str(), text_rest.as_str())
        }
        (wanted, letter) => wanted == letter,
    }
}
