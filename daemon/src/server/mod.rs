//! The daemon's process: it starts, serves HTTP on the store's socket, and ends when it is stopped or idle.

mod idle;
mod outbox;
mod requests;
mod routes;
mod upkeep;
mod workers;

use std::collections::HashMap;
use std::fs;
use std::fs::{File, Permissions, TryLockError};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
use coppice_machine::STACK_BYTES;
use coppice_runtime::{Error, Extension, Home};
use coppice_trace::LogFailure;
use idle::{Clients, IdleWatch};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use workers::Workers;

use crate::attributes::AttributeCopier;
use crate::daemon::Daemon;
use crate::log;
use crate::operations::status::shut_down;

/// How often the daemon looks for what is idle.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long a daemon that has stopped waits for its clients to read their answers.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// What every request is served with. It lasts as long as the process.
struct Server {
    daemon: Daemon,
    extension: Arc<dyn Extension>,
    clients: Arc<Clients>,
    workers: Workers,
    /// The writing ends of commands' inputs, by token, until a client takes them up. Each has what interrupts its request.
    inputs: Mutex<HashMap<u64, (OwnedFd, Arc<coppice_machine::Wakeup>)>>,
    /// Notified once a request has stopped the daemon.
    stopped: Notify,
}

/// Runs the daemon until it is stopped. The process must have no other thread yet.
///
/// With `announce`, one line of JSON on standard output says how the start went: `null`, or the error. Such a daemon
/// was started on demand, and leaves when it is idle.
pub fn serve(home: Home, announce: bool, extension: Arc<dyn Extension>) -> Result<(), Error> {
    let started = start(&home, !announce).map_err(Error::from);
    if announce {
        writeln!(std::io::stdout(), "{}", serde_json::json!(started.as_ref().err())).or_warn("tell how the start went");
        File::open("/dev/null").and_then(|null| Ok(rustix::stdio::dup2_stdout(null)?)).or_warn("close the output");
    }
    let (daemon, listener, lock) = match started? {
        Some(started) => started,
        // Whoever holds the lock serves that client as well as this one would.
        None if announce => return Ok(()),
        None => return Err(Error::conflict(format!("a daemon already owns {}", home.path().display()))),
    };
    tracing::info!(pid = std::process::id(), version = env!("CARGO_PKG_VERSION"), "started");
    let (workers, inputs, stopped) = Default::default();
    let server = Arc::new(Server { daemon, extension, clients: Clients::new(), workers, inputs, stopped });
    let mut threads = tokio::runtime::Builder::new_current_thread();
    let threads = threads.enable_all().thread_stack_size(STACK_BYTES).build().context("starting the daemon")?;
    let served = threads.block_on(listen(server.clone(), listener, announce));
    threads.shutdown_background();
    tracing::info!("ended");
    // The next daemon must not start until this process is gone.
    std::mem::forget((lock, server));
    Ok(served?)
}

/// Takes the store, opens it and listens. None if another daemon has it.
fn start(home: &Home, is_in_foreground: bool) -> Result<Option<(Daemon, UnixListener, File)>> {
    std::env::set_current_dir("/")?;
    crate::sys::keep_buffers();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    home.claim()?;
    let shown = home.path().display();
    // Process images hold whatever their programs had in memory.
    fs::set_permissions(home.path(), Permissions::from_mode(0o700))
        .with_context(|| format!("cannot make {shown} private"))?;
    let lock = File::options().write(true).create(true).truncate(false).open(home.lock());
    let mut lock = lock.with_context(|| format!("cannot write to the store at {shown}"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked.with_context(|| format!("cannot lock the store at {shown}"))?,
    }

    log::start(home, is_in_foreground);
    // A client that finds none there asks, so a full disk only slows it.
    let version = format!("{:16}", env!("CARGO_PKG_VERSION"));
    lock.write_all(version.as_bytes()).or_warn("write the version into the lock");
    let attributes = AttributeCopier::start()?;
    coppice_sandbox::gain_privileges()
        .map_err(|error| Error::from(error).hint("`coppice doctor` says how to allow it"))?;
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    // Once there are threads, each growth of the descriptor table waits for an RCU grace period.
    rustix::io::fcntl_dupfd_cloexec(&lock, most.unwrap_or(u64::MAX).min(1 << 14) as i32 - 1)
        .or_debug("grow the table of descriptors");

    let daemon = Daemon::open(home.clone(), attributes).map_err(crate::doctor::blame_the_host)?;
    if home.socket().exists() {
        tracing::warn!("the last daemon ended without stopping");
        fs::remove_file(home.socket()).or_warn("remove its socket");
    }
    let listener =
        home.at_socket(|path| UnixListener::bind(path)).with_context(|| format!("cannot listen in {shown}"))?;
    fs::set_permissions(home.socket(), Permissions::from_mode(0o600))?;
    Ok(Some((daemon, listener, lock)))
}

impl Server {
    /// Puts all work into the store. Unless it is forced, it fails rather than lose any, and all goes on.
    fn stop(&self, force: bool, warn: &dyn Fn(String)) -> Result<()> {
        tracing::info!(force, "stopping");
        self.extension.stop();
        shut_down(&self.daemon, force, warn).inspect_err(|_| self.extension.resume())
    }

    /// Suspends idle branches and trims the engine's pool, again and again. Returns when the daemon is no longer needed.
    fn watch_for_idleness(&self, may_leave: bool) {
        let Daemon { home, engine, branches, settings, .. } = &self.daemon;
        let (socket, aside, mut watch) = (home.socket(), home.path().join("daemon.leaving"), IdleWatch::default());
        let mut entries = 0;
        // Nobody can reach a daemon whose store was deleted.
        while socket.exists() {
            let idle_after = settings.lock().idle_after.map(|time| time.max(IDLE_POLL_INTERVAL));
            engine.pool.trim(idle_after);
            // Only once the table has doubled, since it reads every branch's name.
            if branches.all().len() > 2 * entries {
                entries = branches.forget_unused().unwrap_or(entries);
            }
            if let Some(time) = idle_after {
                watch.suspend_idle_branches(branches, time);
            }
            let is_idle = || {
                may_leave
                    && idle_after.is_some_and(|time| self.clients.are_gone_for(time))
                    && !self.extension.is_busy()
                    && branches.are_dormant()
            };
            // Later clients wait for the next daemon. One that has just connected gets a round to be noticed.
            let is_leaving = is_idle() && fs::rename(&socket, &aside).is_ok();
            std::thread::sleep(IDLE_POLL_INTERVAL);
            if is_leaving {
                if is_idle() { fs::remove_file(&aside) } else { fs::rename(&aside, &socket) }
                    .or_warn("move the socket");
            }
        }
    }
}

async fn listen(server: Arc<Server>, listener: UnixListener, may_leave: bool) -> Result<()> {
    listener.set_nonblocking(true)?;
    let clients = server.clients.clone();
    let listener = tokio::net::UnixListener::from_std(listener)?.tap_io(move |_| drop(clients.arrive()));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (is_unneeded, mut unneeded) = tokio::sync::oneshot::channel();
    let watched = server.clone();
    std::thread::Builder::new().name("idle".into()).stack_size(STACK_BYTES).spawn(move || {
        watched.watch_for_idleness(may_leave);
        is_unneeded.send(())
    })?;
    let kept = server.clone();
    std::thread::Builder::new()
        .name("upkeep".into())
        .stack_size(STACK_BYTES)
        .spawn(move || upkeep::look_after(&kept.daemon))?;
    let (closing, mut is_closing) = tokio::sync::watch::channel(false);
    let serving = axum::serve(listener, routes::router(server.clone()))
        .with_graceful_shutdown(async move { is_closing.changed().await.or_debug("wait for the stop") });
    let until_stopped = async {
        loop {
            // A daemon that nobody can reach any more has no reason to wait.
            let force = tokio::select! {
                _ = terminate.recv() => false,
                _ = interrupt.recv() => false,
                _ = &mut unneeded => true,
                () = server.stopped.notified() => break,
            };
            let server = server.clone();
            let stopping = move || server.stop(force, &|warning| tracing::warn!("{warning}"));
            let Ok(Err(error)) = tokio::task::spawn_blocking(stopping).await else { break };
            let Error { message, hint, .. } = error.into();
            tracing::error!(hint, "{message}");
        }
        closing.send_replace(true);
        // A client that no longer reads mustn't keep the daemon.
        tokio::time::sleep(CLOSE_TIMEOUT).await
    };
    tokio::select! {
        served = serving => Ok(served?),
        () = until_stopped => Ok(()),
    }
}
