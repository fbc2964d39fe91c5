//! Passes on what the rotation of runner tokens has done.

use std::sync::Arc;

use spotrunner_manager::Command;
use spotrunner_status::ProblemKind;
use tokio::sync::mpsc;

use super::{reload::Reloader, token_rotation::News};

pub async fn follow(reloader: Arc<Reloader>) {
    let (sender, mut news) = mpsc::channel(4);
    tokio::spawn(reloader.rotation.clone().run(sender));
    let (gitlab_runner, problems) = (&reloader.metrics.gitlab_runner, &reloader.health.problems);
    while let Some(news) = news.recv().await {
        match news {
            News::TokensChanged => {
                let _in_turn_with_reloads = reloader.stamp.lock().await;
                reloader.control.tell(Command::Reload(Box::new(reloader.rotation.settings()))).await;
            }
            News::Saved => gitlab_runner.config_saved.with_label_values::<&str>(&[]).inc(),
            News::NotSaved => gitlab_runner.config_saving_errors.with_label_values::<&str>(&[]).inc(),
            News::Problems(messages) if messages.is_empty() => problems.clear_all(ProblemKind::Token),
            News::Problems(messages) => problems.raise(ProblemKind::Token.about(
                "",
                messages.join("\n"),
                "Do as the message says before the token expires, then check with `spotrunner verify`",
            )),
        }
    }
}
