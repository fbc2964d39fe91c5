//! From a running VM to an agent that is ready for a job. Each step has a deadline and a likely cause.

use std::{sync::Arc, time::Duration};

use futures::FutureExt;
use spotrunner_cloud::{Cloud, Urgency, Vm};
use spotrunner_config::{Pool, Runner};
use spotrunner_job::{JobSettings, MIRROR_FLAG, NodeSetup, Preparation, PullPolicy, WantedImage};
use spotrunner_job_setup as job_setup;
use spotrunner_link::{Connection, EarlyPulls, Link, LinkError, printable};
use spotrunner_protocol::{Access, Frame, FromAgent, HostStep, ToAgent};
use spotrunner_status::Diagnosis;
use spotrunner_store::{BootPhase, BuilderEnd, EndKind};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::error;

use super::BuilderTask;
use crate::builder_handle::going_down;

const PREPARE_TIMEOUT: Duration = Duration::from_secs(600);
const LIVENESS_INTERVAL: Duration = Duration::from_secs(15);
const CONSOLE_LINES: usize = 15;
const CONSOLE_BYTES: i64 = 16 * 1024;
const NO_ROUTE: &str = "Most likely it has no route to the registry or the package archive (without an external address it needs Cloud NAT), or the image is past its end of life";

type Booted = (Access, Arc<dyn Link>, Connection);

pub(super) enum Failure {
    Step { step: String, diagnosis: Diagnosis },
    Ended(BuilderEnd),
}

impl BuilderTask {
    pub(super) async fn boot(&self, vm: &Vm, runner: &Runner, pool: &Pool) -> Result<Booted, BuilderEnd> {
        let steps = async {
            let mut began = Instant::now();
            let access = pool
                .access_to(vm, &self.record.placement.machine_type)
                .ok_or_else(|| failed("finding its address", "it has none", "Try google-use-internal-ip"))?;
            let preparing = job_setup::preparation(&runner.job, &pool.engine).map(Ok);
            let (mut preparation, ()) = tokio::try_join!(biased; preparing, self.await_port(vm, &access))
                .map_err(|diagnosis| Failure::Step { step: "reaching SSH".into(), diagnosis })?;
            preparation.setup = NodeSetup { slots: self.record.slots, ..pool.setup.clone() };
            self.passed(BootPhase::Port, &mut began).await;
            let (access, link) = self.install(access, &runner.job, &preparation).await?;
            self.passed(BootPhase::Agent, &mut began).await;
            preparation.docker.take_if(|_| !link.has_docker());
            let connection = self.prepare(&*link, &runner.job, preparation).await?;
            self.passed(BootPhase::Prepare, &mut began).await;
            Ok((access, link, connection))
        };
        let failure = tokio::select! {
            biased;
            result = steps => match result {
                Ok(booted) => return Ok(booted),
                Err(failure) => failure,
            },
            end = self.await_vanishing(vm.instance_id) => Failure::Ended(end),
        };
        Err(match failure {
            Failure::Ended(end) => end,
            Failure::Step { step, diagnosis } => match self.verdict(vm.instance_id).await {
                Ok(Some(end)) => end,
                _ => {
                    let console = self.console_tail().await;
                    error!(
                        step,
                        cause = diagnosis.cause,
                        likely = diagnosis.advice(),
                        console,
                        "Machine failed to boot"
                    );
                    let diagnosis = Diagnosis { cause: format!("failed at {step}: {}", diagnosis.cause), ..diagnosis };
                    let end = self.end_now(EndKind::BootFailed, diagnosis.to_string());
                    BuilderEnd { diagnosis: Some(Box::new(diagnosis)), ..end }
                }
            },
        })
    }

    async fn await_vanishing(&self, instance_id: u64) -> BuilderEnd {
        loop {
            sleep(LIVENESS_INTERVAL).await;
            if let Ok(Some(end)) = self.look_at(instance_id, Urgency::Routine).await {
                return end;
            }
        }
    }

    /// What Docker may pull before the agent runs: nothing, if it is yet to be given options or something is waited for.
    pub(super) async fn early_pulls(&self, job: &JobSettings, preparation: &Preparation) -> EarlyPulls {
        let Preparation { docker, engine, setup, helper_login, .. } = preparation;
        let mirror = engine.flags.first().and_then(|flag| flag.strip_prefix(MIRROR_FLAG)).map(String::from);
        let is_as_it_will_be =
            engine.flags.len() == usize::from(mirror.is_some()) && engine.environment.is_empty() && setup.waits() == 0;
        let docker = docker.as_ref().filter(|it| it.host.is_none() && it.pull_policy != [PullPolicy::Never]);
        let Some(docker) = docker.filter(|_| is_as_it_will_be) else { return EarlyPulls::default() };
        let helper = docker.common_helper_image().map(|name| WantedImage { name, login: helper_login.clone() });
        let expected = self.handle.expected_images.borrow().clone();
        EarlyPulls {
            images: helper.into_iter().chain(job_setup::wanted_images(job, &expected).await).collect(),
            mirror,
        }
    }

    async fn prepare(
        &self,
        link: &dyn Link,
        job: &JobSettings,
        preparation: Preparation,
    ) -> Result<Connection, Failure> {
        let setup = &preparation.setup;
        let patience = PREPARE_TIMEOUT + setup.patience * (setup.waits() + u32::from(setup.awaits_docker));
        let deadline = Instant::now() + patience;
        let try_once = || async {
            let mut connection = Connection::open(link).await?;
            connection.send(ToAgent::Prepare { preparation: Box::new(preparation.clone()) }).await?;
            let mut expected = self.handle.expected_images.subscribe();
            expected.mark_changed();
            let answer = loop {
                tokio::select! {
                    biased;
                    Ok(()) = expected.changed() => {}
                    frame = connection.next() => break frame?,
                }
                let names = expected.borrow_and_update().clone();
                connection.send(ToAgent::Expect { images: job_setup::wanted_images(job, &names).await }).await?;
            };
            Ok(match answer {
                Frame::Message(FromAgent::Ready) => Ok(connection),
                Frame::Message(FromAgent::NotReady { step, cause }) => {
                    Err(failed(&step.to_string(), printable(&cause), likely_cause(step)))
                }
                Frame::Message(FromAgent::Sick { cause }) => {
                    Err(failed("starting Docker", printable(&cause), NO_ROUTE))
                }
                Frame::Message(FromAgent::GoingDown { preempted, .. }) => {
                    Err(Failure::Ended(going_down(preempted, self.services.now())))
                }
                Frame::Message(FromAgent::Preempting) => Err(Failure::Ended(going_down(true, self.services.now()))),
                _ => return Err(LinkError::Violation("it spoke of a job before it had one".into())),
            })
        };
        loop {
            match timeout_at(deadline, try_once()).await {
                Ok(Ok(result)) => return result,
                Ok(Err(LinkError::Unreachable(_))) if Instant::now() < deadline => sleep(Duration::from_secs(1)).await,
                Ok(Err(error)) => {
                    return Err(failed(
                        "talking to the agent",
                        error,
                        "The console or the agent's log on the VM may say why",
                    ));
                }
                Err(_) => {
                    return Err(failed("preparing Docker", format!("not done in {} s", patience.as_secs()), NO_ROUTE));
                }
            }
        }
    }

    async fn console_tail(&self) -> String {
        let console = self.services.cloud.console(&self.vm, -CONSOLE_BYTES).await;
        let console = console.map_or_else(|error| format!("unreadable: {error}"), |console| console.text);
        let lines: Vec<_> = console.lines().rev().take(CONSOLE_LINES).map(printable).collect();
        lines.into_iter().rev().collect::<Vec<_>>().join("\n")
    }
}

/// Of a failure at one of the agent's steps.
fn likely_cause(step: HostStep) -> &'static str {
    match step {
        HostStep::CloudInit => "Correct the builders' user-data or start-up script; if that is slow, raise max_wait",
        HostStep::ConfigureDocker => "Correct the engine-* options, which must agree with the image's own Docker flags",
        HostStep::Sysctls => "Correct sysctls, or load the setting's kernel module in the image",
        HostStep::GpuDriver => {
            "The image or its start-up script must install NVIDIA's driver; if that is slow, raise max_wait"
        }
        HostStep::ReadyCommand => {
            "Correct ready_command, instance_ready_command or what it waits for; if that is slow, raise max_wait"
        }
        HostStep::ContainerNetwork => "Containers cannot fetch google-cos-docker-network-readiness-url",
        _ => NO_ROUTE,
    }
}

pub(super) fn failed(step: &str, cause: impl ToString, likely: &str) -> Failure {
    Failure::Step { step: step.into(), diagnosis: Diagnosis::new(cause, likely) }
}
