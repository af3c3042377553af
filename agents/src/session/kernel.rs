//! The commands that start a branch's kernel and run its cells, and the lines that pass through them.

use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, anyhow};
use coppice_runtime::api::{Exec, Executed, Update};
use coppice_runtime::{Client, Error, ErrorKind, LogFailure};
use serde_json::{Value, json};

use super::Setup;
use crate::common::calls::output_given;
use crate::common::excerpts::last_words;
use crate::common::text::quoted;

pub const RESUME: &str = "cell --resume";
pub const VARIABLES: &str =
    r#"cell 'print(__import__("json").dumps(__import__("coppice_kernel").api.Compact().variables()))'"#;
const START_TIMEOUT_MS: u64 = 120_000;
const MAX_CALL_BYTES: usize = 16 << 20;

/// The kernel's modules, each after those that it imports.
const MODULES: [(&str, &str); 8] = [
    ("link", include_str!("coppice_kernel/link.py")),
    ("loop", include_str!("coppice_kernel/loop.py")),
    ("shells", include_str!("coppice_kernel/shells.py")),
    ("skills", include_str!("coppice_kernel/skills.py")),
    ("variables", include_str!("coppice_kernel/variables.py")),
    ("kernel", include_str!("coppice_kernel/kernel.py")),
    ("api", include_str!("coppice_kernel/api.py")),
    ("main", include_str!("coppice_kernel/main.py")),
];

/// One line of Python that evaluates to the kernel's program, which so leaves no file behind.
fn program() -> String {
    let program = format!(
        "if sys.version_info < (3, 8): sys.exit('the kernel needs Python 3.8 or later')
package = sys.modules['coppice_kernel'] = type(sys)('coppice_kernel')
for name, source in {}:
    module = sys.modules['coppice_kernel.' + name] = vars(package)[name] = type(sys)('coppice_kernel.' + name)
    module.__package__ = 'coppice_kernel'
    exec(compile(source, '<coppice ' + name + '>', 'exec'), vars(module))
module.main()",
        json!(MODULES)
    );
    format!("{}\n", json!(program))
}

/// Starts a branch's kernel. The inner error is for a command that ran, and brought no kernel.
pub fn start(client: &Client, mut exec: Exec, setup: &Setup) -> Result<(Executed, Result<()>), Error> {
    let python = setup.python.as_deref().unwrap_or("python3");
    exec.command = format!("coppice_python={}\n{}", quoted(python), include_str!("start.sh")).into();
    (exec.has_input, exec.timeout_ms) = (true, Some(START_TIMEOUT_MS));
    let (executed, output) = output_given(client, &exec, program().into())?;
    let failure = match &executed.refusal {
        Some(refusal) => Some(anyhow!("{} refused the start of the kernel: {}", refusal.by, refusal.reason)),
        None => (executed.status != 0).then(|| {
            let error = Error::new(
                ErrorKind::Failed,
                format!("cannot start the kernel with {python}: {}", last_words(&output)),
            );
            error.hint("it needs Python 3.8 or later in the branch; --python names one").into()
        }),
    };
    Ok((executed, failure.map_or(Ok(()), Err)))
}

/// The command that runs a cell. A gate sees the code in it exactly as the model wrote it.
pub fn command_for(code: &str) -> String {
    let mut end = "END".to_owned();
    while code.lines().any(|line| line == end) {
        end.push('_');
    }
    format!("cell 3<<'{end}'\n{code}\n{end}")
}

pub enum KernelOutput {
    Output(Vec<u8>),
    Call(Value),
    Ended(Box<Result<Executed, Error>>),
}

/// A command that attends to a cell. Dropping it hangs up.
pub struct CellCommand {
    heard: Receiver<KernelOutput>,
    lines: Sender<Vec<u8>>,
    is_dropped: Arc<AtomicBool>,
}

struct Lines(Receiver<Vec<u8>>, Cursor<Vec<u8>>);

impl Read for Lines {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.position() == self.1.get_ref().len() as u64 {
            self.1 = Cursor::new(self.0.recv().unwrap_or_default());
        }
        self.1.read(buffer)
    }
}

impl CellCommand {
    pub fn begin(client: &Client, mut exec: Exec, opening: &Value) -> Result<Self> {
        let ((tell, heard), (lines, unsent)) = (mpsc::sync_channel(64), mpsc::channel());
        let attendance = Self { heard, lines, is_dropped: Arc::default() };
        attendance.tell(opening);
        let is_dropped = attendance.is_dropped.clone();
        let client = client.clone().hanging_up_when(move || is_dropped.load(Ordering::Relaxed));
        exec.has_input = true;
        std::thread::Builder::new().name("cell".into()).spawn(move || {
            let (mut line, pass_on) =
                (Vec::new(), |heard| tell.send(heard).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe)));
            let ended = client.call_with_input(&exec, Lines(unsent, Cursor::default()), |update| match update {
                Update::Stdout { data } => pass_on(KernelOutput::Output(data)),
                Update::Stderr { data } => data.split_inclusive(|byte| *byte == b'\n').try_for_each(|part| {
                    line.extend(&part[..part.len().min(MAX_CALL_BYTES - line.len())]);
                    let call = part.ends_with(b"\n").then(|| serde_json::from_slice(&std::mem::take(&mut line)));
                    call.and_then(Result::ok).map_or(Ok(()), |call| pass_on(KernelOutput::Call(call)))
                }),
                _ => Ok(()),
            });
            pass_on(KernelOutput::Ended(ended.into()))
        })?;
        Ok(attendance)
    }

    pub fn tell(&self, message: &Value) {
        self.lines.send(format!("{message}\n").into()).or_debug("write to a kernel");
    }

    pub fn hear(&self, timeout: Duration) -> Option<KernelOutput> {
        self.heard.recv_timeout(timeout).ok()
    }
}

impl Drop for CellCommand {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
    }
}
