//! The patterns of `${A#b}` and `${A%b}`. A glob library would have to be tried on every prefix in turn.

use std::ops::RangeInclusive;

enum Token {
    Star,
    Letter { among: Vec<RangeInclusive<char>>, negated: bool },
}

/// `value` without its shortest or longest prefix or suffix that matches. Takes their lengths' product in steps.
pub fn trim<'a>(value: &'a str, pattern: &str, from_end: bool, longest: bool) -> &'a str {
    let (mut letters, mut tokens): (Vec<_>, _) = (value.chars().collect(), tokens(pattern));
    if from_end {
        letters.reverse();
        tokens.reverse();
    }
    // Whether the tokens so far match the first so many letters.
    let mut matches = vec![false; letters.len() + 1];
    matches[0] = true;
    for token in tokens {
        match token {
            Token::Star => (0..letters.len()).for_each(|at| matches[at + 1] |= matches[at]),
            Token::Letter { among, negated } => {
                for (at, letter) in letters.iter().enumerate().rev() {
                    matches[at + 1] = matches[at] && among.iter().any(|range| range.contains(letter)) != negated;
                }
                matches[0] = false;
            }
        }
    }
    let count = if longest { matches.iter().rposition(|it| *it) } else { matches.iter().position(|it| *it) };
    let bytes: usize = letters[..count.unwrap_or(0)].iter().map(|letter| letter.len_utf8()).sum();
    if from_end { &value[..value.len() - bytes] } else { &value[bytes..] }
}

fn tokens(pattern: &str) -> Vec<Token> {
    let (letters, mut tokens): (Vec<_>, _) = (pattern.chars().collect(), Vec::new());
    let plain = |letter: char| Token::Letter { among: vec![letter..=letter], negated: false };
    let mut rest = &letters[..];
    loop {
        let (token, after) = match rest {
            [] => return tokens,
            ['*', after @ ..] => (Token::Star, after),
            ['?', after @ ..] => (Token::Letter { among: Vec::new(), negated: true }, after),
            ['[', after @ ..] => class(after).unwrap_or((plain('['), after)),
            ['\\', letter, after @ ..] | [letter, after @ ..] => (plain(*letter), after),
        };
        tokens.push(token);
        rest = after;
    }
}

/// From what follows a `[`. `None` if it never closes.
fn class(letters: &[char]) -> Option<(Token, &[char])> {
    let negated = matches!(letters, ['!' | '^', ..]);
    let (mut rest, mut among) = (&letters[negated.into()..], Vec::new());
    loop {
        let (range, after) = match rest {
            [] => return None,
            [']', after @ ..] if !among.is_empty() => return Some((Token::Letter { among, negated }, after)),
            [from, '-', to, after @ ..] if *to != ']' => (*from..=*to, after),
            [letter, after @ ..] => (*letter..=*letter, after),
        };
        among.push(range);
        rest = after;
    }
}
