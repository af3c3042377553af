//! Makes stopped threads run system calls on our behalf, for state that only a process can read about itself.
//!
//! Nothing is mapped for this. The runner lies in the unused tail of the vDSO, and the calls borrow the far
//! end of the main stack, whose bytes are put back afterwards.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;

use crate::arch::{self, CODE_BYTES};
use crate::freeze::{self, Task};
use crate::obstacle;
use crate::script::{Call, Script};
use crate::sys::ptrace::{Stop, Tracee};

/// Ends a batch. The kernel never raises it, and unlike a trap it leaves the program's handlers as they are.
const DONE: i32 = libc::SIGSTKFLT;

/// Where in a process injected code and data go.
#[derive(Clone)]
pub struct Site {
    pub code: u64,
    pub pass: u64,
    scratch: Range<u64>,
}

impl Site {
    pub fn prepare(tracee: Tracee, vdso_end: u64, stack: Range<u64>, pass: u64) -> Result<Self> {
        // The image ends in section headers and padding, neither of which is used at run time.
        let code = vdso_end - CODE_BYTES as u64;
        if tracee.read::<[u8; CODE_BYTES]>(code)? != *arch::code() {
            for (address, word) in (code..).step_by(8).zip(arch::code().as_chunks().0) {
                tracee.poke(address, u64::from_ne_bytes(*word)).context("writing to the vDSO")?;
            }
        }
        Ok(Self { code, pass, scratch: stack })
    }

    /// Has the first thread make one call, and gives that call's own outcome.
    pub fn call(&self, tasks: &mut [Task], call: Call) -> Result<std::io::Result<u64>> {
        let mut batch = Batch::new(self);
        let ticket = batch.on_thread(0).call(call);
        batch.run(tasks).map(|()| batch.result(ticket))
    }
}

/// Where a value will be once the batch has run.
#[derive(Clone, Copy)]
pub struct Slot<T>(u64, PhantomData<T>);

/// Which call's result is meant.
#[derive(Clone, Copy)]
pub struct CallIndex(usize);

/// Calls for the threads of one process, which all run at once.
pub struct Batch {
    site: Site,
    script: Script,
    calls: Vec<Call>,
    /// For each thread that takes part, its index and its first call.
    turns: Vec<(usize, usize)>,
    calls_at: u64,
}

impl Batch {
    pub fn new(site: &Site) -> Self {
        let script = Script::new(site.scratch.start);
        Self { site: site.clone(), script, calls: Vec::new(), turns: Vec::new(), calls_at: 0 }
    }

    /// The calls that follow are for this thread.
    pub fn on_thread(&mut self, index: usize) -> &mut Self {
        match self.turns.last() {
            Some((current, _)) if *current == index => return self,
            Some(_) => self.calls.push(Call::stop(DONE)),
            None => {}
        }
        self.turns.push((index, self.calls.len()));
        self
    }

    pub fn call(&mut self, call: Call) -> CallIndex {
        self.calls.push(call.may_fail());
        CallIndex(self.calls.len() - 1)
    }

    /// For the data that calls point to.
    pub fn script(&mut self) -> &mut Script {
        &mut self.script
    }

    /// Adds a call that fills a `T`, whose address it is given.
    pub fn ask<T: Pod>(&mut self, call: impl FnOnce(u64) -> Call) -> Slot<T> {
        let address = self.script.value(T::zeroed());
        self.call(call(address));
        Slot(address, PhantomData)
    }

    pub fn answer<T: Pod>(&self, slot: Slot<T>) -> T {
        self.script.read(slot.0)
    }

    /// What is now at an address that [`Batch::script`] gave.
    pub fn read<T: Pod>(&self, address: u64) -> T {
        self.script.read(address)
    }

    /// A call's result as the kernel gives it, with an error as its negative number.
    pub fn raw_result(&self, ticket: CallIndex) -> i64 {
        self.script.read::<Call>(self.calls_at + (ticket.0 * size_of::<Call>()) as u64).result
    }

    pub fn result(&self, ticket: CallIndex) -> std::io::Result<u64> {
        match self.raw_result(ticket) {
            errno @ -4095..0 => Err(std::io::Error::from_raw_os_error(-errno as i32)),
            value => Ok(value as u64),
        }
    }

    /// Leaves the threads stopped. Their own registers return when the tasks are dropped.
    pub fn run(&mut self, tasks: &mut [Task]) -> Result<()> {
        self.calls.push(Call::stop(DONE));
        self.calls.iter_mut().for_each(|call| *call = call.with_pass(self.site.pass));
        self.calls_at = self.script.calls(&self.calls);
        let (memory, base) = (tasks[0].tracee, self.script.base());
        let mut borrowed = vec![0; self.script.contents().len()];
        ensure!(borrowed.len() as u64 <= self.site.scratch.end - base, "its stack has no room for a batch of calls");
        memory.read_bytes(base, &mut borrowed)?;
        memory.write_bytes(base, self.script.contents())?;
        let outcome = self.run_turns(tasks).and_then(|()| Ok(memory.read_bytes(base, self.script.contents())?));
        memory.write_bytes(base, &borrowed)?;
        outcome
    }

    fn run_turns(&self, tasks: &mut [Task]) -> Result<()> {
        let mut outcome = Ok(());
        let mut started = Vec::new();
        for &(index, first) in &self.turns {
            let Task { tracee, registers, .. } = tasks[index];
            let start = || {
                tracee.set_signal_mask(!(1 << (DONE - 1)))?;
                tracee.set_registers(
                    registers.running(self.site.code, self.calls_at + (first * size_of::<Call>()) as u64),
                )?;
                tracee.resume(0)
            };
            match start() {
                Ok(()) => started.push(index),
                Err(error) => outcome = Err(error.into()),
            }
        }
        for index in started.into_iter().rev() {
            outcome = await_done(&mut tasks[index], self.site.code).and(outcome);
        }
        outcome
    }
}

fn await_done(task: &mut Task, code: u64) -> Result<()> {
    loop {
        match freeze::next_stop(task.tracee).context("it didn't finish a batch of calls")? {
            Stop::Signal(DONE) if arch::has_finished(&task.tracee.registers()?, code) => return Ok(()),
            Stop::Signal(signal @ (DONE | libc::SIGSTOP)) => task.deferred.push(signal),
            Stop::Signal(signal) => bail!("a batch of calls raised signal {signal}"),
            Stop::Interrupted { .. } => {}
            Stop::Gone => bail!(obstacle::passing("was killed while it was being captured")),
        }
        task.tracee.resume(0)?;
    }
}
