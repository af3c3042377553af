//! Makes a stopped thread's seccomp or Landlock call for it, and notes what that does.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};

use super::landlock::{PATH_RULE, PORT_RULE, Ruleset};
use super::{Confinements, Kind, Layer, LayerId, PREAMBLE_LENGTH, question, top_layer};
use crate::files;
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::script::{Call, Script};

const ALL_THREADS: u64 = libc::SECCOMP_FILTER_FLAG_TSYNC;
const FAIL_WITH_ESRCH: u64 = libc::SECCOMP_FILTER_FLAG_TSYNC_ESRCH;
/// The flags of `landlock_restrict_self` that only say what is logged.
const LOGGING: u64 = 7;

struct Installer<'a> {
    confinements: &'a mut Confinements,
    site: &'a Site,
    tasks: &'a mut [Task],
    caller: usize,
}

impl Confinements {
    /// Makes the call that `tasks[caller]` is stopped in.
    /// `tasks` are all threads of the process. Returns the call's result as the kernel gives it.
    pub fn install(&mut self, site: &Site, tasks: &mut [Task], caller: usize) -> Result<i64> {
        let (registers, mut installer) =
            (tasks[caller].registers, Installer { confinements: self, site, tasks, caller });
        let (number, [a, b, c, d, ..]) = (registers.syscall().context("it was in no call")?, registers.arguments());
        let followed = match number {
            libc::SYS_prctl => installer.filter(0, c),
            libc::SYS_seccomp => installer.filter(b as u32 as u64, c),
            libc::SYS_landlock_create_ruleset => installer.create_ruleset(a, b),
            libc::SYS_landlock_add_rule => installer.add_rule(a, b as u32 as u64, c, d),
            _ => installer.restrict(a, b as u32 as u64),
        };
        // What can't be followed is mostly a mistake, for the kernel to name.
        followed.or_else(|_| {
            let result = installer.call(caller, |_| Call::new(number, [a, b, c, d]));
            installer.confinements.is_incomplete |= !matches!(result, Ok(..0));
            result
        })
    }
}

/// Each of these fails only before it has changed anything.
impl Installer<'_> {
    fn call(&mut self, thread: usize, call: impl FnOnce(&mut Script) -> Call) -> Result<i64> {
        let mut batch = Batch::new(self.site);
        let call = call(batch.script());
        let ticket = batch.on_thread(thread).call(call);
        batch.run(self.tasks)?;
        Ok(batch.raw_result(ticket))
    }

    fn read_words(&self, address: u64, bytes: u64) -> Result<Vec<u64>> {
        let mut words = vec![0; bytes.div_ceil(8) as usize];
        self.tasks[0].tracee.read_bytes(address, &mut bytemuck::cast_slice_mut(&mut words)[..bytes as usize])?;
        Ok(words)
    }

    fn borrow(&self, number: u64) -> Result<std::os::fd::OwnedFd> {
        files::borrow(self.tasks[0].tracee.0, number as i32)
    }

    fn top(&mut self, thread: usize) -> Result<Option<LayerId>> {
        let mut batch = Batch::new(self.site);
        let ticket = batch.on_thread(thread).call(question());
        batch.run(self.tasks).map(|()| top_layer(batch.result(ticket)))
    }

    fn add_layer(&mut self, thread: usize, flags: u64, kind: Kind<super::Noted>) -> Result<i64> {
        let layer = Layer { below: self.top(thread)?, flags, kind };
        let (id, pass) = (self.confinements.add(layer.clone())?, self.site.pass);
        self.call(thread, |script| layer.filter_call(id, pass, script))
    }

    fn filters_of(&mut self, thread: usize) -> Result<Vec<(u64, Kind<super::Noted>)>> {
        let top = self.top(thread)?;
        let filters =
            self.confinements.layers.under(top).into_iter().filter(|(_, layer)| matches!(layer.kind, Kind::Filter(_)));
        Ok(filters.map(|(_, layer)| (layer.flags, layer.kind.clone())).collect())
    }

    /// Installs a seccomp filter, on every thread if `flags` ask for that.
    /// Restored threads have copies of their filters and not the same ones, so the kernel can't be left to sync them.
    fn filter(&mut self, flags: u64, header: u64) -> Result<i64> {
        let [length, address] = self.tasks[0].tracee.read::<[u64; 2]>(header)?;
        let length = length as u16 as usize;
        ensure!((1..=libc::BPF_MAXINSNS as usize - PREAMBLE_LENGTH).contains(&length), "it has no room for a preamble");
        let new =
            (flags & !(ALL_THREADS | FAIL_WITH_ESRCH), Kind::Filter(self.read_words(address, 8 * length as u64)?));

        let (mut wanted, mut others) = (self.filters_of(self.caller)?, Vec::new());
        for thread in (0..self.tasks.len()).filter(|_| flags & ALL_THREADS != 0) {
            let own = self.filters_of(thread)?;
            if !wanted.starts_with(&own) {
                let tid = self.tasks[thread].status.number("NSpid")?;
                return Ok(if flags & FAIL_WITH_ESRCH == 0 { tid } else { -i64::from(libc::ESRCH) });
            }
            others.extend((thread != self.caller).then_some((thread, own.len())));
        }
        let result = self.add_layer(self.caller, new.0, new.1.clone())?;
        wanted.push(new);
        for (thread, count) in others.into_iter().filter(|_| result == 0) {
            let has_flag = self.call(thread, |_| Call::prctl(libc::PR_SET_NO_NEW_PRIVS, 1)).is_ok();
            let mut missing = wanted[count..].iter().cloned();
            if !has_flag || !missing.all(|(flags, kind)| matches!(self.add_layer(thread, flags, kind), Ok(0))) {
                return Ok(-i64::from(libc::ENOMEM));
            }
        }
        Ok(result)
    }

    fn create_ruleset(&mut self, address: u64, size: u64) -> Result<i64> {
        ensure!((8..=4096).contains(&size), "the kernel refuses that size");
        let attributes = self.read_words(address, size)?;
        let bytes = bytemuck::cast_slice(&attributes);
        let number =
            self.call(self.caller, |script| Call::new(libc::SYS_landlock_create_ruleset, [script.bytes(bytes), size]))?;
        if let Ok(fd) = self.borrow(number as u64) {
            self.confinements.rulesets.note(fd, Ruleset { attributes, files: Vec::new(), ports: Vec::new() });
        }
        Ok(number)
    }

    fn add_rule(&mut self, number: u64, kind: u64, address: u64, flags: u64) -> Result<i64> {
        ensure!([PATH_RULE, PORT_RULE].contains(&kind) && flags as u32 == 0, "it is no known kind of rule");
        let [access, object] = self.read_words(address, if kind == PATH_RULE { 12 } else { 16 })?[..] else {
            unreachable!()
        };
        let file = (kind == PATH_RULE)
            .then(|| self.borrow(object).and_then(|file| self.confinements.rulesets.note_file(&file)))
            .transpose()?;
        let fd = self.borrow(number)?;
        let result = self.call(self.caller, |script| {
            Call::new(libc::SYS_landlock_add_rule, [number, kind, script.value([access, object])])
        })?;
        match (self.confinements.rulesets.find(fd.as_fd()).filter(|_| result == 0), file) {
            (Some(ruleset), Some(file)) => ruleset.files.push((access, file)),
            (Some(ruleset), None) => ruleset.ports.push([access, object]),
            (None, _) => {}
        }
        Ok(result)
    }

    fn restrict(&mut self, number: u64, flags: u64) -> Result<i64> {
        ensure!(flags & !LOGGING == 0, "it has an unknown flag");
        let fd = self.borrow(number)?;
        let ruleset = self.confinements.rulesets.find(fd.as_fd()).context("the ruleset is unknown")?.clone();
        let result = self.call(self.caller, |_| Call::new(libc::SYS_landlock_restrict_self, [number, flags]))?;
        self.confinements.is_incomplete |=
            result == 0 && !matches!(self.add_layer(self.caller, flags, Kind::Landlock(ruleset)), Ok(0));
        Ok(result)
    }
}
