//! A blocking client of the daemon, which it starts when there is none.

mod handling;
mod upgrade;

use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::http::request::Builder;
use hyper::{Method, Request, Response};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::api::{self, Line, Operation, Update};
use crate::{Error, Home, Keys, sys};

/// How long to wait for another daemon to finish starting or stopping.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);
/// All of the environment that a daemon keeps: what it needs to find programs and to reach a model's server.
const DAEMON_VARIABLES: [&str; 7] =
    ["PATH", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"];

/// A longer one is no setting of an agent's, and a request's head has only so much room.
const MAX_VARIABLE_BYTES: usize = 4 << 10;
const MAX_VARIABLES_BYTES: usize = 48 << 10;

const SENSELESS: &str = "the daemon's answer makes no sense";
/// How often a call looks whether it is to hang up.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Calls a store's daemon, and starts it if there is none. Each call blocks, and has a connection of its own.
#[derive(Clone)]
pub struct Client {
    home: Home,
    /// None for a daemon that is another machine's to start.
    executable: Option<PathBuf>,
    keys: Keys,
    is_cancelled: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
}

type Input = Box<dyn Read + Send>;

impl Client {
    /// `executable` is the `coppice` program to start the daemon with. The keys are those in the environment.
    pub fn new(home: Home, executable: impl Into<PathBuf>) -> Self {
        Self { home, executable: Some(executable.into()), keys: Keys::from_env(), is_cancelled: None }
    }

    /// The agents that this client starts, forks or wakes ask their models with these.
    pub fn with_keys(self, keys: Keys) -> Self {
        Self { keys, ..self }
    }

    /// Like this one, for a daemon that something relays to the socket `daemon.sock` in that folder.
    #[doc(hidden)]
    pub fn relayed(&self, folder: Home) -> Self {
        Self { home: folder, executable: None, ..self.clone() }
    }

    /// Its calls fail soon after this holds, which interrupts a running command and ends a watch.
    pub fn hanging_up_when(self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self { is_cancelled: Some(Arc::new(is_cancelled)), ..self }
    }

    /// Whether the condition of [`Client::hanging_up_when`] holds.
    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled.as_ref().is_some_and(|is_cancelled| is_cancelled())
    }

    pub fn keys(&self) -> &Keys {
        &self.keys
    }

    /// Ends once the condition of [`Client::hanging_up_when`] holds.
    #[doc(hidden)]
    pub async fn until_cancelled(&self) {
        let Some(is_cancelled) = &self.is_cancelled else { return std::future::pending().await };
        while !is_cancelled() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// Whether a daemon is there now. Asking doesn't start one.
    pub fn is_daemon_running(&self) -> bool {
        self.try_connect().is_ok()
    }

    /// Ignores the [`Update`]s, a command's output and warnings among them.
    pub fn call<O: Operation>(&self, request: &O) -> Result<O::Reply, Error> {
        self.call_with(request, |_| Ok(()))
    }

    /// An error from `on_update` hangs up, which interrupts a running command.
    pub fn call_with<O: Operation>(
        &self,
        request: &O,
        on_update: impl FnMut(Update) -> io::Result<()>,
    ) -> Result<O::Reply, Error> {
        request.check(&self.home)?;
        Ok(self.converse(self.dial(O::ROUTE)?, request, None, on_update)?)
    }

    /// For a request that has input, which is read on another thread for as long as the operation takes it.
    pub fn call_with_input<O: Operation>(
        &self,
        request: &O,
        input: impl Read + Send + 'static,
        on_update: impl FnMut(Update) -> io::Result<()>,
    ) -> Result<O::Reply, Error> {
        request.check(&self.home)?;
        Ok(self.converse(self.dial(O::ROUTE)?, request, Some(Box::new(input)), on_update)?)
    }

    /// Saves every running branch, and returns once the daemon has ended. `None` if there was none.
    pub fn stop_daemon(&self, on_update: impl FnMut(Update) -> io::Result<()>) -> Result<Option<api::Daemon>, Error> {
        self.stop_daemon_with(&api::Stop::new(), on_update)
    }

    /// Like [`Client::stop_daemon`], with the request's options.
    pub fn stop_daemon_with(
        &self,
        request: &api::Stop,
        on_update: impl FnMut(Update) -> io::Result<()>,
    ) -> Result<Option<api::Daemon>, Error> {
        // After one that was killed, another starts just to leave the store so that its owner can delete it.
        if !self.is_daemon_running() && !self.home.path().join(Home::OTHER_OWNERS).exists() {
            return Ok(None);
        }
        let daemon = self.call_with(request, on_update)?;
        let pid = rustix::process::Pid::from_raw(daemon.pid as i32);
        if let Some(Ok(process)) = pid.map(|pid| rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()))
        {
            let mut exit = [PollFd::new(&process, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut exit, None)).context("waiting for the daemon to end")?;
        }
        Ok(Some(daemon))
    }

    fn try_connect(&self) -> io::Result<UnixStream> {
        self.home.at_socket(|path| UnixStream::connect(path))
    }

    fn connect(&self) -> Result<UnixStream> {
        let start = Instant::now();
        loop {
            match self.try_connect() {
                Ok(stream) => return Ok(stream),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied || start.elapsed() > CONNECT_TIMEOUT => {
                    return Err(error)
                        .with_context(|| format!("cannot reach the daemon of {}", self.home.path().display()));
                }
                Err(_) if File::open(self.home.lock()).is_ok_and(|lock| lock.try_lock_shared().is_err()) => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(_) => self.start_daemon()?,
            }
        }
    }

    /// Returns once the new daemon listens, or has found another in its place.
    fn start_daemon(&self) -> Result<()> {
        let executable = self.executable.as_ref().context("its relay has ended")?;
        self.home.claim()?;
        let log = OpenOptions::new().create(true).append(true).mode(0o600).open(self.home.log());
        let log = log.with_context(|| format!("cannot write to the store at {}", self.home.path().display()))?;
        let mut command = Command::new(executable);
        command.args(["daemon", "run", "--announce"]).env_clear().env("COPPICE_HOME", self.home.path());
        let is_kept = |name: &std::ffi::OsStr| DAEMON_VARIABLES.iter().any(|kept| name.eq_ignore_ascii_case(kept));
        command.envs(std::env::vars_os().filter(|(name, _)| is_kept(name)));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log);
        let mut daemon = sys::start_afresh(&mut command, 0)
            .spawn()
            .with_context(|| format!("cannot start {}", executable.display()))?;
        let mut line = String::new();
        BufReader::new(daemon.stdout.take().context("the daemon has no output")?).read_line(&mut line)?;
        // A client that outlives the daemon mustn't keep a zombie.
        std::thread::Builder::new().spawn(move || daemon.wait())?;
        match serde_json::from_str::<Option<Error>>(&line) {
            Ok(outcome) => outcome.map_or(Ok(()), |error| Err(error.into())),
            Err(_) => bail!(self.lost("as it started")),
        }
    }

    /// This process's variables that a profile could name. Keys go apart from them, and another machine gets none.
    fn variables(&self) -> BTreeMap<String, String> {
        let all = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let all = all.filter(|(name, value)| {
            self.executable.is_some() && !name.ends_with("_API_KEY") && name.len() + value.len() <= MAX_VARIABLE_BYTES
        });
        let mut room = MAX_VARIABLES_BYTES;
        all.filter(|(name, value)| room.checked_sub(name.len() + value.len() + 6).map(|left| room = left).is_some())
            .collect()
    }

    fn dial(&self, route: &str) -> Result<Call> {
        let stream = self.connect()?;
        // Any daemon can be asked what it is, and stopped.
        if [api::Status::ROUTE, api::Stop::ROUTE].contains(&route) || !self.may_be_outdated() {
            return Call::on(stream);
        }
        drop(stream);
        self.replace_older_daemon()?;
        Call::on(self.connect()?)
    }

    fn lost(&self, when: &str) -> Error {
        Error::failed(format!("the daemon ended {when}"))
            .hint(format!("every committed step is intact; {} may say why", self.home.log().display()))
    }

    fn converse<O: Operation>(
        &self,
        call: Call,
        request: &O,
        input: Option<Input>,
        mut on_update: impl FnMut(Update) -> io::Result<()>,
    ) -> Result<O::Reply> {
        #[derive(Deserialize)]
        struct Done<T> {
            result: T,
        }
        let line = self.exchange(call, O::ROUTE, serde_json::to_vec(request)?, input, &mut on_update)?;
        Ok(serde_json::from_slice::<Done<O::Reply>>(&line).context(SENSELESS)?.result)
    }

    /// Sends a request, and returns the line that has its result. It isn't generic, so that it is compiled only once.
    fn exchange(
        &self,
        Call { threads, sender }: Call,
        route: &str,
        request: Vec<u8>,
        mut input: Option<Input>,
        on_update: &mut dyn FnMut(Update) -> io::Result<()>,
    ) -> Result<Vec<u8>> {
        let body = Full::new(Bytes::from(request));
        let head = head(Method::POST, route)
            .header(api::KEYS_HEADER, BASE64_STANDARD.encode(serde_json::to_vec(&self.keys)?))
            .header(api::VARIABLES_HEADER, BASE64_STANDARD.encode(serde_json::to_vec(&self.variables())?));
        let conversation = async {
            let response = send(sender, head, body).await.map_err(|_| self.lost("before it answered"))?;
            let (mut body, mut pending, mut raw_left) = (response.into_body(), Vec::new(), 0);
            while let Some(Ok(frame)) = body.frame().await {
                let mut rest = frame.data_ref().map_or(&[][..], |data| data);
                while !rest.is_empty() {
                    if raw_left > 0 {
                        let (data, after) = rest.split_at(rest.len().min(raw_left));
                        (raw_left, rest) = (raw_left - data.len(), after);
                        on_update(Update::Stdout { data: data.to_vec() })?;
                        continue;
                    }
                    rest.read_until(b'\n', &mut pending)?;
                    if !pending.ends_with(b"\n") {
                        continue;
                    }
                    let line = std::mem::take(&mut pending);
                    match serde_json::from_slice(&line).context(SENSELESS)? {
                        Line::Done { result: IgnoredAny } => return Ok(line),
                        Line::Error(error) => return Err(error.into()),
                        Line::Update(update) => on_update(update)?,
                        Line::Raw { size } => raw_left = size,
                        Line::Input { token } => {
                            let (stream, input) =
                                (self.try_connect()?, input.take().unwrap_or_else(|| Box::new(io::empty())));
                            send_input(stream, token, input).context("cannot start a thread for the input")?;
                        }
                    }
                }
            }
            Err(anyhow!(self.lost("before it answered")))
        };
        threads.block_on(async {
            tokio::select! {
                reply = conversation => reply,
                () = self.until_cancelled() => bail!("the call was cancelled"),
            }
        })
    }
}

/// A connection that is ready for its one request.
struct Call<B = Full<Bytes>> {
    threads: tokio::runtime::Runtime,
    sender: SendRequest<B>,
}

impl<B: Body<Data = Bytes, Error: std::error::Error + Send + Sync> + Send + 'static> Call<B> {
    fn on(stream: UnixStream) -> Result<Self> {
        let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        stream.set_nonblocking(true)?;
        let sender = threads.block_on(async {
            let stream = hyper_util::rt::TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
            let (sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        Ok(Self { threads, sender })
    }
}

fn head(method: Method, route: &str) -> Builder {
    Request::builder().method(method).uri(format!("/v1/{route}")).header("host", "coppice")
}

async fn send<B: Body + 'static>(mut sender: SendRequest<B>, head: Builder, body: B) -> Result<Response<Incoming>> {
    Ok(sender.send_request(head.header("content-type", "application/json").body(body)?).await?)
}

/// Starts to send a request's input. The sending fails once the command has ended, which is of no concern to anyone.
fn send_input(stream: UnixStream, token: u64, mut input: Input) -> io::Result<()> {
    let (sender, mut chunks) = tokio::sync::mpsc::channel(4);
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 256 << 10];
        loop {
            // An error breaks the request off, so that the daemon takes no part of the input for the whole.
            let frame = match input.read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|count| Frame::data(Bytes::copy_from_slice(&buffer[..count]))),
            };
            if frame.is_err() | sender.blocking_send(frame).is_err() {
                return;
            }
        }
    })?;
    let body = StreamBody::new(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context)));
    let put = move || {
        let Call { threads, sender } = Call::on(stream)?;
        threads.block_on(send(sender, head(Method::PUT, &format!("input/{token}")), body)).map(drop)
    };
    std::thread::Builder::new().spawn(put).map(drop)
}
