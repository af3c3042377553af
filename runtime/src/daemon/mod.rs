//! The one process that owns a store and its running branches.

mod guest;
mod idle;
mod outbox;
mod routes;
mod workers;

use std::fs::{self, File, Permissions, TryLockError};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::serve::ListenerExt;
pub use guest::{Guest, Visitor};
use idle::{Clients, Looks};
use rustix::process::{Resource, Rlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::helper::AttributeCopier;
use crate::runtime::{Runtime, STACK_BYTES};
use crate::{Error, Home};

/// How often the daemon looks for what is idle.
const ROUND: Duration = Duration::from_millis(500);

/// Runs the daemon until it is stopped. The process must have no other thread yet.
///
/// With `announce`, one line of JSON on standard output says how the start went: `null`, or the error. Such a daemon
/// was started on demand, and leaves when it is idle.
pub fn serve(home: Home, announce: bool, guest: Arc<dyn Guest>) -> Result<(), Error> {
    let started = start(&home).map_err(Error::from);
    if announce {
        let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(started.as_ref().err()));
        let _ = File::open("/dev/null").map(rustix::stdio::dup2_stdout);
    }
    let (runtime, listener, lock) = match started? {
        Some(started) => started,
        // Whoever holds the lock serves that client as well as this one would.
        None if announce => return Ok(()),
        None => return Err(Error::conflict(format!("a daemon already owns {}", home.path().display()))),
    };
    let mut threads = tokio::runtime::Builder::new_current_thread();
    let threads = threads.enable_all().thread_stack_size(STACK_BYTES).build();
    let threads = threads.context("starting the daemon")?;
    let served = threads.block_on(listen(runtime, guest, listener, announce));
    threads.shutdown_background();
    // The next daemon must not start until this process is gone.
    std::mem::forget(lock);
    Ok(served?)
}

/// None if another daemon has the store.
fn start(home: &Home) -> Result<Option<(Arc<Runtime>, UnixListener, File)>> {
    std::env::set_current_dir("/")?;
    crate::sys::keep_buffers();
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    home.claim()?;
    let shown = home.path().display();
    // Process images hold whatever their programs had in memory.
    fs::set_permissions(home.path(), Permissions::from_mode(0o700))
        .with_context(|| format!("cannot make {shown} private"))?;
    let lock = File::create(home.lock()).with_context(|| format!("cannot write to the store at {shown}"))?;
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => return Ok(None),
        locked => locked.with_context(|| format!("cannot lock the store at {shown}"))?,
    }

    let attributes = AttributeCopier::start()?;
    coppice_sandbox::gain_privileges()
        .map_err(|error| Error::from(error).hint("`coppice doctor` says how to allow it"))?;
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    // Once there are threads, each growth of the descriptor table waits for an RCU grace period.
    drop(rustix::io::fcntl_dupfd_cloexec(&lock, most.unwrap_or(u64::MAX).min(1 << 14) as i32 - 1));

    let runtime = Runtime::open(home.clone(), attributes).map_err(crate::doctor::blame_the_machine)?;
    let _ = fs::remove_file(home.socket());
    let listener =
        home.at_socket(|path| UnixListener::bind(path)).with_context(|| format!("cannot listen in {shown}"))?;
    fs::set_permissions(home.socket(), Permissions::from_mode(0o600))?;
    Ok(Some((runtime, listener, lock)))
}

/// The log is in the store, whose disk may be full.
fn log(level: &str, message: &str) {
    let _ = writeln!(std::io::stderr(), "{level}: {message}");
}

/// Unless it is forced, it fails rather than lose work, and all goes on.
fn stop(runtime: &Runtime, guest: &dyn Guest, force: bool, warn: &dyn Fn(String)) -> Result<()> {
    guest.stop();
    runtime.shut_down(force, warn).inspect_err(|_| guest.resume())
}

/// Returns when the daemon is no longer needed.
fn keep_house(runtime: &Runtime, guest: &dyn Guest, clients: &Clients, may_leave: bool) {
    let (socket, aside, mut looks) =
        (runtime.home.socket(), runtime.home.path().join("daemon.leaving"), Looks::default());
    // Nobody can reach a daemon whose store was deleted.
    while socket.exists() {
        let settings = *runtime.settings.lock();
        let idle_after = settings.idle_after.map(|time| time.max(ROUND));
        runtime.warm.trim(settings.warm_memory, idle_after);
        idle_after.into_iter().for_each(|time| looks.put_idle_branches_away(runtime, time));
        let is_idle = || {
            may_leave
                && idle_after.is_some_and(|time| clients.are_gone_for(time))
                && !guest.is_busy()
                && runtime.is_dormant()
        };
        // Later clients wait for the next daemon. One that has just connected gets a round to be noticed.
        let is_leaving = is_idle() && fs::rename(&socket, &aside).is_ok();
        std::thread::sleep(ROUND);
        if is_leaving {
            let _ = if is_idle() { fs::remove_file(&aside) } else { fs::rename(&aside, &socket) };
        }
    }
}

async fn listen(runtime: Arc<Runtime>, guest: Arc<dyn Guest>, listener: UnixListener, may_leave: bool) -> Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (closing, mut is_closing) = tokio::sync::watch::channel(false);
    let (clients, (is_unneeded, mut unneeded)) = (Clients::new(), tokio::sync::oneshot::channel());
    let (watched, kept, seen, counted) = (runtime.clone(), runtime.clone(), clients.clone(), clients.clone());
    let (asked, dismissed) = (guest.clone(), guest.clone());
    let listener = listener.tap_io(move |_| drop(counted.arrive()));
    std::thread::Builder::new().name("keeper".into()).stack_size(STACK_BYTES).spawn(move || {
        keep_house(&kept, &*asked, &seen, may_leave);
        is_unneeded.send(())
    })?;
    tokio::spawn(async move {
        loop {
            // A daemon that nobody can reach any more has no reason to wait.
            let force = tokio::select! {
                _ = terminate.recv() => false,
                _ = interrupt.recv() => false,
                _ = &mut unneeded => true,
                () = watched.stopped.notified() => break,
            };
            let (runtime, guest) = (watched.clone(), dismissed.clone());
            let stopping = move || stop(&runtime, &*guest, force, &|warning| log("warning", &warning));
            let Ok(Err(error)) = tokio::task::spawn_blocking(stopping).await else { break };
            let Error { message, hint, .. } = error.into();
            log("error", &message);
            hint.iter().for_each(|hint| log("hint", hint));
        }
        let _ = closing.send(true);
    });
    let mut is_overdue = is_closing.clone();
    let serving = axum::serve(listener, routes::router(runtime, guest, clients)).with_graceful_shutdown(async move {
        let _ = is_closing.changed().await;
    });
    tokio::select! {
        served = serving => Ok(served?),
        // A client that no longer reads mustn't keep the daemon.
        () = async { drop(is_overdue.changed().await); tokio::time::sleep(Duration::from_secs(1)).await } => Ok(()),
    }
}
