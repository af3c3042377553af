//! A process's interval timers and POSIX timers, and the clocks that they run on.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::freeze::Task;
use crate::image::{Image, Living};
use crate::inject::Batch;
use crate::proc::{self, Fields};
use crate::script::{Call, Script};
use crate::thread::Thread;
use crate::{obstacle, sys};

/// A restore reaches a timer's id by using up the ids below it.
const MAX_TIMER_ID: u64 = 100_000;

/// An interval and the time left, each as seconds and a fraction.
type Setting = [u64; 4];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timers {
    intervals: [Setting; 3],
    posix: Vec<PosixTimer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PosixTimer {
    id: u64,
    clock: i32,
    signal: i32,
    value: u64,
    notify: i32,
    thread: i32,
    setting: Setting,
}

impl Timers {
    pub fn ask(batch: &mut Batch, tasks: &[Task]) -> Result<impl FnOnce(&Batch) -> Self + use<>> {
        let intervals = [0, 1, 2].map(|which| batch.ask(|setting| Call::new(libc::SYS_getitimer, [which, setting])));
        let ask =
            |timer: PosixTimer| (batch.ask(|setting| Call::new(libc::SYS_timer_gettime, [timer.id, setting])), timer);
        let posix: Vec<_> = listed(tasks)?.into_iter().map(ask).collect();
        Ok(move |batch: &Batch| Self {
            intervals: intervals.map(|slot| batch.answer(slot)),
            posix: posix.into_iter().map(|(slot, timer)| PosixTimer { setting: batch.answer(slot), ..timer }).collect(),
        })
    }

    /// Whether one is set that runs on while its process sleeps, as those on processor time don't.
    pub fn is_any_running(&self) -> bool {
        let counts_cpu =
            |clock| clock < 0 || [libc::CLOCK_PROCESS_CPUTIME_ID, libc::CLOCK_THREAD_CPUTIME_ID].contains(&clock);
        let posix = self.posix.iter().filter(|timer| !counts_cpu(timer.clock)).map(|timer| timer.setting);
        posix.chain([self.intervals[libc::ITIMER_REAL as usize]]).any(|setting| setting[2..] != [0, 0])
    }

    /// The threads that timers aim at must exist by now.
    pub fn restore(&self, script: &mut Script, calls: &mut Vec<Call>) {
        for (which, setting) in (0..).zip(self.intervals).filter(|(_, setting)| *setting != Setting::default()) {
            calls.push(Call::new(libc::SYS_setitimer, [which, script.value(setting)]));
        }
        let created = script.value(0u64);
        let mut next_id = 0;
        for timer in &self.posix {
            for unused in next_id..timer.id {
                calls.push(Call::new(libc::SYS_timer_create, [libc::CLOCK_MONOTONIC as u64, 0, created]));
                calls.push(Call::new(libc::SYS_timer_delete, [unused]));
            }
            next_id = timer.id + 1;
            let mut event = [0; 16];
            event[..5].copy_from_slice(&[
                timer.value as i32,
                (timer.value >> 32) as i32,
                timer.signal,
                timer.notify,
                timer.thread,
            ]);
            calls.push(Call::new(libc::SYS_timer_create, [timer.clock as u64, script.value(event), created]));
            calls.push(Call::new(libc::SYS_timer_settime, [timer.id, 0, script.value(timer.setting)]));
        }
    }
}

impl Image {
    /// Whether the mere passing of time would make one of its processes do something.
    pub fn has_timer(&self) -> bool {
        let waits = |living: &Living| living.attributes.has_timer() || living.threads.iter().any(Thread::has_deadline);
        self.living().any(waits)
            || self.files.timers().any(|(_, timer)| timer.is_set())
            || self.files.has_socket_timeout()
    }
}

fn listed(tasks: &[Task]) -> Result<Vec<PosixTimer>> {
    let fields = Fields::read(&format!("/proc/{}/timers", tasks[0].tracee.0))?;
    let mut timers = Vec::new();
    for (((id, signal), notify), clock) in
        fields.all("ID").zip(fields.all("signal")).zip(fields.all("notify")).zip(fields.all("ClockID"))
    {
        let (signal, value) = signal.split_once('/').context("a timer has no value")?;
        let (notify, thread) = match notify.split_once("/tid.") {
            Some((_, tid)) => {
                let task = tasks.iter().find(|task| task.tracee.0.to_string() == tid);
                let task = task.ok_or_else(|| obstacle::held("a timer for a thread that has ended"))?;
                (libc::SIGEV_THREAD_ID, task.status.number("NSpid")?)
            }
            None => (if notify.starts_with("none") { libc::SIGEV_NONE } else { libc::SIGEV_SIGNAL }, 0),
        };
        let (id, clock, signal) = (proc::parse(id)?, proc::parse(clock)?, proc::parse(signal)?);
        ensure!(id <= MAX_TIMER_ID, obstacle::held(format!("a timer with an id above {MAX_TIMER_ID}")));
        let value = u64::from_str_radix(value, 16)?;
        timers.push(PosixTimer { id, clock, signal, value, notify, thread, setting: Setting::default() });
    }
    timers.sort_by_key(|timer| timer.id);
    Ok(timers)
}

/// The monotonic and boot clocks as a sandbox reads them. In a fork they carry on from the step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Clocks([Duration; 2]);

const NANOSECONDS: i128 = 1_000_000_000;

/// How far a sandbox's clocks are ahead of this process's.
#[derive(Clone, Copy, Default)]
pub struct ClockOffsets([i128; 2]);

fn our_clocks() -> [i128; 2] {
    [ClockId::Monotonic, ClockId::Boottime]
        .map(clock_gettime)
        .map(|time| i128::from(time.tv_sec) * NANOSECONDS + i128::from(time.tv_nsec))
}

/// The offsets of a time namespace that no process has entered yet.
pub struct TimeOffsets {
    file: File,
    /// How far this process's clocks are ahead of the machine's.
    ours: [i128; 2],
}

impl TimeOffsets {
    /// Gives this process's later children a time namespace, and returns the file that sets it.
    pub fn make() -> Result<OwnedFd> {
        sys::unshare_time().context("making a time namespace")?;
        Ok(File::options().read(true).write(true).open("/proc/self/timens_offsets")?.into())
    }

    pub fn new(file: OwnedFd) -> Result<Self> {
        // A new namespace starts out as its maker's, which is ours.
        let (mut file, mut text) = (File::from(file), String::new());
        file.read_to_string(&mut text)?;
        file.rewind()?;
        let numbers: Vec<i128> = text.split_ascii_whitespace().filter_map(|word| word.parse().ok()).collect();
        let [a, a_fraction, b, b_fraction] = numbers[..] else { anyhow::bail!("unexpected clock offsets: {text}") };
        Ok(Self { file, ours: [a * NANOSECONDS + a_fraction, b * NANOSECONDS + b_fraction] })
    }

    /// Has the clocks carry on from `clocks`, as of now.
    pub fn set(mut self, clocks: Clocks) -> Result<ClockOffsets> {
        let now = our_clocks();
        let lead = [0, 1].map(|clock| clocks.0[clock].as_nanos() as i128 - now[clock]);
        let line = |(clock, name): (usize, &str)| {
            let offset = lead[clock] + self.ours[clock];
            format!("{name} {} {}\n", offset.div_euclid(NANOSECONDS), offset.rem_euclid(NANOSECONDS))
        };
        let lines = [(0, "monotonic"), (1, "boottime")].map(line).concat();
        self.file.write_all(lines.as_bytes()).context("setting the clocks")?;
        Ok(ClockOffsets(lead))
    }
}

impl Clocks {
    pub fn capture(lead: ClockOffsets) -> Self {
        let now = our_clocks();
        Self([0, 1].map(|clock| Duration::from_nanos((now[clock] + lead.0[clock]) as u64)))
    }
}
