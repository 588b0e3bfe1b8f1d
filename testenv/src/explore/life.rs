//! One life of the operator, from its start to its crash. A factory has a runtime of its own and a program a process
//! group, so that all that either has spawned ends with it.

use std::{
    fs::{self, File},
    future::{pending, poll_fn},
    os::unix::process::CommandExt,
    panic::AssertUnwindSafe,
    path::{Path, PathBuf},
    pin::pin,
    process::{Child, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicIsize, Ordering},
    },
    time::Duration,
};

use futures::{FutureExt, future::LocalBoxFuture};
use remuda_generic::{
    __private::{Pending, pending_work},
    SharedControllerFactory,
};
use tokio::{runtime::Runtime, task::JoinHandle};

use super::{Cluster, Outcome, gate::Gate};
use crate::{
    FaultProxy, Result,
    error::{Context, blocking},
    folder::{Folder, Watchdog},
};

const LOG_LINES: usize = 5;
/// How long a crash waits for code that blocks its thread. Its requests go nowhere either way.
const LONGEST_BLOCK: Duration = Duration::from_secs(5);

type Build<'a> = dyn Fn(kube::Client, Cluster) -> LocalBoxFuture<'a, Outcome<SharedControllerFactory>> + 'a;
type Launch<'a> = dyn Fn(&Path, &Cluster) -> Command + 'a;

pub(super) enum Operator<'a> {
    Factory(Box<Build<'a>>),
    Program(Box<Launch<'a>>),
}

pub(super) struct Life {
    pub gate: Arc<Gate>,
    body: Body,
}

enum Body {
    Factory(Hosted),
    Program(Box<Program>),
}

struct Hosted {
    runtime: Option<Runtime>,
    /// The factory and its `run`, or why there is none.
    running: Result<(SharedControllerFactory, JoinHandle<()>), String>,
    /// The runtime's threads that are not parked.
    busy_threads: Arc<AtomicIsize>,
}

struct Program {
    child: Child,
    log: PathBuf,
    // Dropped before the proxy, so that no child sees its connection break.
    _killer: Watchdog,
    _proxy: FaultProxy,
}

/// Turns a panic of the user's code into its error.
pub(super) async fn caught<T>(work: impl Future<Output = Outcome<T>>) -> Outcome<T> {
    AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(format!("panicked: {}", message.unwrap_or_default()).into())
    })
}

impl Life {
    pub async fn start(
        operator: &Operator<'_>,
        gate: Arc<Gate>,
        cluster: &Cluster,
        folder: &Folder,
        patience: Duration,
    ) -> Result<Self> {
        let body = match operator {
            Operator::Factory(build) => Body::Factory(Hosted::start(build, &gate, cluster, patience).await?),
            Operator::Program(launch) => {
                Body::Program(Box::new(Program::start(launch, &gate, cluster, folder).await?))
            }
        };
        Ok(Self { gate, body })
    }

    /// Why it has ended, if it has done so by itself.
    pub fn exit(&mut self) -> Option<Vec<String>> {
        match &mut self.body {
            Body::Factory(Hosted { running: Err(error), .. }) => {
                Some(vec![format!("it cannot start: {error}")])
            }
            Body::Factory(Hosted { running: Ok((_, run)), .. }) => {
                run.is_finished().then(|| vec!["its factory has stopped".to_owned()])
            }
            Body::Program(program) => {
                let status = program.child.try_wait().ok()??;
                Some([format!("it ended with {status}")].into_iter().chain(self.last_words()).collect())
            }
        }
    }

    /// The end of a program's output.
    pub fn last_words(&self) -> Vec<String> {
        let Body::Program(program) = &self.body else { return Vec::new() };
        let log = fs::read(&program.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_LINES)..].iter().map(|line| format!("> {line}")).collect()
    }

    /// What a factory has yet to do. A program does not tell.
    pub fn pending(&self) -> Vec<Pending> {
        match &self.body {
            Body::Factory(Hosted { running: Ok((factory, _)), .. }) => pending_work(factory),
            _ => Vec::new(),
        }
    }

    pub fn is_computing(&self) -> bool {
        matches!(&self.body, Body::Factory(hosted) if hosted.busy_threads.load(Ordering::SeqCst) > 0)
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.body, Body::Program(_)) && !self.gate.has_been_used()
    }

    /// Ends it with no drain. Once this returns, each of its writes has landed or never will.
    pub async fn kill(self) -> Result<()> {
        let Self { gate, mut body } = self;
        gate.shut.cancel();
        blocking(move || {
            if let Body::Factory(hosted) = &mut body {
                hosted.runtime.take().into_iter().for_each(|runtime| runtime.shutdown_timeout(LONGEST_BLOCK));
            }
            drop(body);
            Ok(())
        })
        .await?;
        gate.close().await;
        Ok(())
    }
}

impl Hosted {
    async fn start(
        build: &Build<'_>,
        gate: &Arc<Gate>,
        cluster: &Cluster,
        patience: Duration,
    ) -> Result<Self> {
        let busy_threads = Arc::new(AtomicIsize::new(0));
        let count = |change: isize| {
            let busy_threads = busy_threads.clone();
            move || _ = busy_threads.fetch_add(change, Ordering::SeqCst)
        };
        // A thread is named before it starts, and one of the blocking pool ends with its work.
        let spawned = count(1);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_keep_alive(Duration::ZERO)
            .thread_name_fn(move || {
                spawned();
                "explored-operator".to_owned()
            })
            .on_thread_stop(count(-1))
            .on_thread_park(count(-1))
            .on_thread_unpark(count(1))
            .enable_all()
            .build()
            .cannot("start the operator's runtime")?;
        let handle = runtime.handle().clone();
        let mut hosted = Self {
            runtime: Some(runtime),
            running: Err("it did not return a factory".to_owned()),
            busy_threads,
        };

        let mut building = pin!(caught(async { build(gate.client(), cluster.clone()).await }));
        // What the user's code spawns then belongs to the life.
        let building = poll_fn(|context| {
            let _runtime = handle.enter();
            building.as_mut().poll(context)
        });
        if let Ok(Some(built)) = tokio::time::timeout(patience, gate.shut.run_until_cancelled(building)).await
        {
            hosted.running = built.map_err(|error| error.to_string()).map(|factory| {
                (factory.clone(), handle.spawn(async move { drop(factory.run(pending()).await) }))
            });
        }
        Ok(hosted)
    }
}

impl Drop for Hosted {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Program {
    async fn start(
        launch: &Launch<'_>,
        gate: &Arc<Gate>,
        cluster: &Cluster,
        folder: &Folder,
    ) -> Result<Self> {
        let upstream = gate.clone();
        let proxy = FaultProxy::start_on(cluster.namespace(), move || Ok(upstream.client())).await?;
        let killer = Watchdog::spawn("kill -s KILL 0", folder.path())?;
        let log = folder.path().join("operator.log");
        let output = File::create(&log).cannot("create the operator's log")?;
        let mut command = launch(proxy.kubeconfig(), cluster);
        // These would send it to another server.
        for variable in ["KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT", "HTTPS_PROXY", "https_proxy"] {
            command.env_remove(variable);
        }
        command
            .env("KUBECONFIG", proxy.kubeconfig())
            .stdin(Stdio::null())
            .stdout(output.try_clone().cannot("create the operator's log")?)
            .stderr(output)
            .process_group(killer.process_group());
        let child = command.spawn().cannot(format!("start {}", command.get_program().display()))?;
        Ok(Self { child, log, _killer: killer, _proxy: proxy })
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
