//! Shows what an operation tells while it is at work.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use coppice_runtime::api::{Operation, Update};
use coppice_runtime::{Client, Error};
use indicatif::{HumanCount, ProgressBar, ProgressStyle};

use crate::render;
use crate::render::style::WARNING;

/// How often progress is printed where it can't be redrawn.
const LINE_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Updates {
    /// For `exec`, whose standard error is the command's own.
    is_quiet_in_pipes: bool,
    bar: Option<(String, ProgressBar)>,
    last_line: Option<(String, Instant)>,
    /// The failure that made us hang up.
    failure: Option<io::Error>,
}

pub fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

pub fn call<O: Operation>(client: &Client, request: &O) -> anyhow::Result<O::Reply> {
    Updates::default().during(|show| client.call_with(request, show))
}

/// A request's reply, with all that it printed on either stream. Other updates are ignored.
pub fn output_of<O: Operation>(client: &Client, request: &O) -> Result<(O::Reply, Vec<u8>), Error> {
    let mut output = Vec::new();
    let reply = client.call_with(request, |update| {
        if let Update::Stdout { data } | Update::Stderr { data } = update {
            output.extend(data);
        }
        Ok(())
    })?;
    Ok((reply, output))
}

impl Updates {
    pub fn for_exec() -> Self {
        Self { is_quiet_in_pipes: true, ..Self::default() }
    }

    pub fn during<T>(
        mut self,
        work: impl FnOnce(&mut dyn FnMut(Update) -> io::Result<()>) -> Result<T, Error>,
    ) -> anyhow::Result<T> {
        let outcome = work(&mut |update| self.show(update).map_err(|error| self.failure.insert(error).kind().into()));
        self.clear();
        self.failure.map_or(Ok(outcome), Err)?.map_err(Into::into)
    }

    pub fn clear(&mut self) {
        if let Some((_, bar)) = self.bar.take() {
            bar.finish_and_clear();
        }
    }

    pub fn show(&mut self, update: Update) -> io::Result<()> {
        if let Update::Progress { task, done, total } = update {
            return self.show_progress(task, done, total);
        }
        self.clear();
        match update {
            Update::Stdout { data } => io::stdout().write_all(&data).and_then(|()| io::stdout().flush()),
            Update::Stderr { data } => io::stderr().write_all(&data),
            Update::Warning { message } => {
                writeln!(anstream::stderr(), "{WARNING}warning:{WARNING:#} {}", render::printable(&message))
            }
            Update::Remark { message } => writeln!(io::stderr(), "note: {}", render::printable(&message)),
            _ => Ok(()),
        }
    }

    fn show_progress(&mut self, task: String, done: u64, total: Option<u64>) -> io::Result<()> {
        if !io::stderr().is_terminal() {
            let is_recent =
                self.last_line.as_ref().is_some_and(|(last, when)| *last == task && when.elapsed() < LINE_INTERVAL);
            if !self.is_quiet_in_pipes && !is_recent {
                let of_total = total.map(|total| format!(" of {}", HumanCount(total))).unwrap_or_default();
                writeln!(io::stderr(), "{task}: {}{of_total}", HumanCount(done))?;
                self.last_line = Some((task, Instant::now()));
            }
            return Ok(());
        }
        if self.bar.as_ref().is_some_and(|(current, _)| *current != task) {
            self.clear();
        }
        let (_, bar) = self.bar.get_or_insert_with(|| {
            let template =
                if total.is_some() { "{msg} {wide_bar} {human_pos}/{human_len}" } else { "{msg}: {human_pos}" };
            let style = ProgressStyle::with_template(template).expect("both templates are valid");
            (task.clone(), ProgressBar::new(total.unwrap_or(0)).with_style(style).with_message(task))
        });
        bar.set_position(done);
        Ok(())
    }
}
