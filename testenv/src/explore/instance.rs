//! One instance of the operator under test, from its start to its crash. A factory gets its own runtime and a program
//! its own process group, so that every task or child process ends with the instance.

use std::{
    future::{pending, poll_fn},
    panic::AssertUnwindSafe,
    path::Path,
    pin::pin,
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, future::LocalBoxFuture};
use remuda_generic::{
    __private::{Pending, TimersOf, advance_timers, pending_work, terminal_errors},
    SharedControllerFactory,
};
use tokio::{runtime::Runtime, task::JoinHandle};

use super::{Cluster, Exploration, Outcome, hooks::hook_thread, interceptor::Interceptor};
use crate::{FaultProxy, Result, cleanup::Watchdog, error::Context, process::Process, support::blocking};

/// How long a crash waits for operator code that blocks its thread. That code's requests are dropped in any case.
const LONGEST_BLOCK: Duration = Duration::from_secs(5);

type Build<'a> = dyn Fn(kube::Client, Cluster) -> LocalBoxFuture<'a, Outcome<SharedControllerFactory>> + 'a;
type Launch<'a> = dyn Fn(&Path, &Cluster) -> Command + 'a;

/// How to start the operator.
pub(super) enum Operator<'a> {
    Factory(Box<Build<'a>>),
    Program(Box<Launch<'a>>),
}

pub(super) struct Instance {
    pub interceptor: Arc<Interceptor>,
    kind: InstanceKind,
}

enum InstanceKind {
    Factory(HostedFactory),
    /// The killer is dropped before the proxy, so that no child process sees its connection break.
    Program {
        process: Process,
        _killer: Watchdog,
        _proxy: Box<FaultProxy>,
    },
}

struct HostedFactory {
    runtime: Option<Runtime>,
    /// The factory and the task that runs it, or the reason that it could not be built.
    running: Result<(SharedControllerFactory, JoinHandle<()>), String>,
    /// How many of the runtime's threads are not parked.
    busy_threads: Arc<AtomicIsize>,
}

/// Turns a panic in the user's code into an error.
pub(super) async fn caught<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("panicked: {}", message.unwrap_or_default()).into())
    })
}

impl Instance {
    pub async fn start(
        options: &Exploration<'_>,
        interceptor: Arc<Interceptor>,
        cluster: &Cluster,
    ) -> Result<Self> {
        let kind = match &options.operator {
            Operator::Factory(build) => InstanceKind::Factory(
                HostedFactory::start(build, &interceptor, cluster, options.patience).await?,
            ),
            Operator::Program(launch) => {
                let proxy = FaultProxy::start_on(cluster.namespace(), || Ok(interceptor.client()))?;
                let mut command = launch(proxy.kubeconfig(), cluster);
                // These variables would send the program to another server.
                for variable in
                    ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HTTPS_PROXY", "https_proxy"]
                {
                    command.env_remove(variable);
                }
                command.env("KUBECONFIG", proxy.kubeconfig()).stdin(Stdio::null());
                let log = proxy.kubeconfig().with_file_name("operator.log");
                let killer = Watchdog::killer(cluster.folder())?;
                let process = Process::spawn("the operator", &mut command, log, &killer)?;
                InstanceKind::Program { process, _killer: killer, _proxy: Box::new(proxy) }
            }
        };
        Ok(Self { interceptor, kind })
    }

    /// Why the operator has stopped, if it has stopped by itself.
    pub fn exit(&mut self) -> Option<Vec<String>> {
        let reason = match &mut self.kind {
            InstanceKind::Factory(hosted) => match &hosted.running {
                Err(error) => format!("it cannot start: {error}"),
                Ok((_, run)) => run.is_finished().then_some("its factory has stopped")?.to_owned(),
            },
            InstanceKind::Program { process, .. } => {
                format!("it ended with {}", process.exit_status().ok()??)
            }
        };
        Some([reason].into_iter().chain(self.log_tail()).collect())
    }

    /// The last lines of a program's output.
    pub fn log_tail(&self) -> Vec<String> {
        let InstanceKind::Program { process, .. } = &self.kind else { return Vec::new() };
        process.log_tail(5).iter().map(|line| format!("> {line}")).collect()
    }

    fn factory(&self) -> Option<&SharedControllerFactory> {
        let InstanceKind::Factory(HostedFactory { running: Ok((factory, _)), .. }) = &self.kind else {
            return None;
        };
        Some(factory)
    }

    /// The work that a factory still has to do. A program cannot report its work.
    pub fn pending(&self) -> Vec<Pending> {
        self.factory().map(pending_work).unwrap_or_default()
    }

    /// Each key of a factory whose last run has failed, with its error.
    pub fn errors(&self) -> Vec<String> {
        let all = self.pending().into_iter().chain(self.factory().map(terminal_errors).unwrap_or_default());
        all.filter_map(|work| Some(format!("{}: {}", work.what, work.error?))).collect()
    }

    /// Makes a factory's timers fire within `delay`: all of them, or only those of handlers that wait for something.
    pub fn advance_timers(&self, delay: Duration, keys: TimersOf) {
        self.factory().inspect(|factory| advance_timers(factory, delay, keys));
    }

    pub fn is_computing(&self) -> bool {
        matches!(&self.kind, InstanceKind::Factory(hosted) if hosted.busy_threads.load(Ordering::SeqCst) > 0)
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.kind, InstanceKind::Program { .. }) && !self.interceptor.has_been_used()
    }

    /// Stops the operator as a crash would. Once this returns, each of its writes has either taken effect or never
    /// will.
    pub async fn kill(self) -> Result<()> {
        let Self { interceptor, mut kind } = self;
        interceptor.shut.cancel();
        blocking(move || {
            if let InstanceKind::Factory(hosted) = &mut kind {
                hosted.runtime.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(LONGEST_BLOCK));
            }
            drop(kind);
            Ok(())
        })
        .await?;
        interceptor.close().await;
        Ok(())
    }
}

impl HostedFactory {
    async fn start(
        build: &Build<'_>,
        interceptor: &Arc<Interceptor>,
        cluster: &Cluster,
        patience: Duration,
    ) -> Result<Self> {
        let busy_threads = Arc::new(AtomicIsize::new(0));
        let count = |change: isize| {
            let busy_threads = busy_threads.clone();
            move || _ = busy_threads.fetch_add(change, Ordering::SeqCst)
        };
        // A thread counts as busy from when it is named, which is before it starts. With no keep-alive, a thread of the
        // blocking pool stops as soon as its work is done.
        let spawned = count(1);
        let hooked = interceptor.clone();
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_keep_alive(Duration::ZERO)
            .thread_name_fn(move || {
                spawned();
                "explored-operator".to_owned()
            })
            .on_thread_start(move || hook_thread(&hooked))
            .on_thread_stop(count(-1))
            .on_thread_park(count(-1))
            .on_thread_unpark(count(1))
            .enable_all()
            .build()
            .cannot("start the operator's runtime")?;
        let handle = runtime.handle().clone();
        let running = Err("it did not return a factory".to_owned());
        let mut hosted = Self { runtime: Some(runtime), running, busy_threads };

        let mut building = pin!(caught(async { build(interceptor.client(), cluster.clone()).await }));
        // Polled within the operator's runtime, so that the tasks that the user's code spawns end with this instance.
        let building = poll_fn(|context| {
            let _runtime = handle.enter();
            building.as_mut().poll(context)
        });
        if let Ok(Some(built)) =
            tokio::time::timeout(patience, interceptor.shut.run_until_cancelled(building)).await
        {
            hosted.running = built.map_err(|error| error.to_string()).map(|factory| {
                (factory.clone(), handle.spawn(async move { drop(factory.run(pending()).await) }))
            });
        }
        Ok(hosted)
    }
}

impl Drop for HostedFactory {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
