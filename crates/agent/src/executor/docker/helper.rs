//! The agent's end of the helper container; `task::relay` is the other.

use anyhow::{Context, bail};
use bollard::{
    container::{AttachContainerResults, LogOutput},
    models::ContainerCreateBody,
};
use bytes::{Bytes, BytesMut};
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::{Decoder, LengthDelimitedCodec};

use super::Engine;
use crate::{
    executor,
    executor::TaskOutput,
    task::{
        Work,
        relay::{ERR, EXIT, OUT},
    },
};

const LONGEST_COMPLAINT: usize = 2000;

pub struct Helper {
    id: String,
    spec: ContainerCreateBody,
    /// The tasks that have readied the container, which its replacement needs too.
    set_up: Vec<String>,
    streams: AttachContainerResults,
    unsent: BytesMut,
    received: BytesMut,
    frames: LengthDelimitedCodec,
    /// Of the latest task. Frames of earlier ones, which were abandoned, are skipped.
    number: u8,
}

impl Helper {
    pub async fn start(engine: &Engine, spec: ContainerCreateBody) -> anyhow::Result<Self> {
        let advice = "Docker must run on the same machine as spotrunner-agent, which is mounted into the helper";
        let id = engine.create_container("helper", spec.clone(), None).await;
        let id = id.map_err(|it| if format!("{it:#}").contains("bind source") { it.context(advice) } else { it })?;
        let streams = engine.start_attached(&id).await.context("starting the helper container")?;
        Ok(Self {
            id,
            spec,
            set_up: Vec::new(),
            streams,
            unsent: BytesMut::new(),
            received: BytesMut::new(),
            frames: LengthDelimitedCodec::new(),
            number: 0,
        })
    }

    pub async fn is_running(&mut self, engine: &Engine) -> bool {
        engine.is_running(&self.id).await
    }

    /// A restart of Docker cuts the container's input, even where it leaves containers running.
    pub async fn replace(&mut self, engine: &Engine) -> anyhow::Result<()> {
        engine.state(&self.id).await.ok();
        engine.remove_container(&self.id).await.ok();
        let mut fresh = Self::start(engine, self.spec.clone()).await?;
        for task_line in self.set_up.clone() {
            fresh.set_up(task_line).await?;
        }
        *self = fresh;
        Ok(())
    }

    /// Notes a task that a replacement must do too.
    pub fn remember(&mut self, task_line: String) {
        self.set_up.push(task_line);
    }

    async fn set_up(&mut self, task_line: String) -> anyhow::Result<()> {
        self.remember(task_line.clone());
        self.run_with(task_line, |_, _| {}).await.map(drop)
    }

    pub async fn run(&mut self, context: &executor::Context, work: Work) -> anyhow::Result<i32> {
        let mut output = TaskOutput::new(context, Some(&work));
        let printed = |kind, bytes: &[u8]| if kind == OUT { output.out(bytes) } else { output.err(bytes) };
        self.run_with(context.task_line(work), printed).await
    }

    /// Hands the task's output to `printed`, and gives its exit code.
    pub async fn run_with(&mut self, task_line: String, mut printed: impl FnMut(u8, &[u8])) -> anyhow::Result<i32> {
        self.number = self.number.wrapping_add(1);
        self.unsent.extend_from_slice(task_line.as_bytes());
        self.streams.input.write_all_buf(&mut self.unsent).await.context("the helper container has gone")?;
        self.streams.input.flush().await?;
        loop {
            match &self.next_frame().await?[..] {
                [_, number, ..] if *number != self.number => {}
                [kind @ (OUT | ERR), _, bytes @ ..] => printed(*kind, bytes),
                [EXIT, _, code] => return Ok((*code).into()),
                _ => bail!("the helper container sent nonsense"),
            }
        }
    }

    async fn next_frame(&mut self) -> anyhow::Result<Bytes> {
        let mut complaint = Vec::new();
        loop {
            if let Some(frame) = self.frames.decode(&mut self.received)? {
                return Ok(frame.freeze());
            }
            match self.streams.output.next().await.transpose().context("reading from the helper container")? {
                Some(LogOutput::StdErr { message }) if complaint.len() < LONGEST_COMPLAINT => complaint.extend(message),
                Some(LogOutput::StdOut { message }) => self.received.extend_from_slice(&message),
                Some(_) => {}
                None => bail!("the helper container ended early. {}", String::from_utf8_lossy(&complaint).trim()),
            }
        }
    }
}
