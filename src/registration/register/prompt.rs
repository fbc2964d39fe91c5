//! Questions on stderr, answered on stdin.

use std::io::{self, IsTerminal};

use anyhow::{Context, ensure};

pub struct Prompt {
    pub is_interactive: bool,
}

impl Prompt {
    /// `given` is the default, and all that there is to go by under `--non-interactive`.
    pub fn required(&self, question: &str, flag: &str, given: Option<String>) -> anyhow::Result<String> {
        self.insist(flag, given, |given| line(question, given))
    }

    /// The end of the input is an empty answer, since a script may not expect the question.
    pub fn optional(&self, question: &str, given: Option<String>) -> anyhow::Result<Option<String>> {
        let answer = if self.is_interactive { line(question, given.as_deref())? } else { None };
        Ok(answer.filter(|answer| !answer.is_empty()).or(given))
    }

    /// Shows neither the default nor what is typed.
    pub fn secret(&self, question: &str, flag: &str, given: Option<String>) -> anyhow::Result<String> {
        self.insist(flag, given, |given| match io::stdin().is_terminal() {
            true => {
                let default = given.map_or("", |_| "[as given]: ");
                Ok(Some(rpassword::prompt_password(format!("{question}\n{default}"))?.trim().into()))
            }
            false => line(question, given.map(|_| "as given")),
        })
    }

    fn insist(
        &self,
        flag: &str,
        given: Option<String>,
        ask: impl Fn(Option<&str>) -> io::Result<Option<String>>,
    ) -> anyhow::Result<String> {
        if !self.is_interactive {
            return given.with_context(|| format!("{flag} is needed"));
        }
        loop {
            let answer = ask(given.as_deref())?;
            ensure!(answer.is_some(), "the input ended before the questions did. For a script, add --non-interactive");
            if let Some(answer) = answer.filter(|answer| !answer.is_empty()).or(given.clone()) {
                return Ok(answer);
            }
        }
    }
}

/// `None` at the end of the input.
fn line(question: &str, default: Option<&str>) -> io::Result<Option<String>> {
    eprint!("{question}\n{}", default.map(|default| format!("[{default}]: ")).unwrap_or_default());
    let mut answer = String::new();
    Ok((io::stdin().read_line(&mut answer)? > 0).then(|| answer.trim().into()))
}
