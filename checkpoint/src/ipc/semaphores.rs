//! System V semaphores, and what each process will undo on them as it exits.
//!
//! No call tells an adjustment. But the kernel fails an operation with `ERANGE` if that would take the adjustment out of
//! range, and undoes a list of operations that ends in one which would wait. So a process can search for its own.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::{Permissions, Row};
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::restore::RestoreHost;
use crate::script::{Call, Script};
use crate::sys::{self, IpcKind};

const UNDO: i16 = 0x1000;
const NO_WAIT: i16 = libc::IPC_NOWAIT as i16;
/// As many as fit on every main stack.
const QUESTIONS_PER_BATCH: usize = 512;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SemaphoreSet {
    permissions: Permissions,
    creator: (u32, u32),
    values: Vec<u16>,
    /// Programs take a set on which nothing has operated for one that its maker is still filling.
    was_used: bool,
}

/// What a process will add to one semaphore as it exits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adjustment {
    set: i32,
    semaphore: u16,
    /// The semaphore's value at the step.
    value: u16,
    amount: i16,
}

/// Operations that add `change` to the adjustment and leave the value as it was.
fn shifting(semaphore: u16, value: u16, mut change: i32) -> Vec<[i16; 3]> {
    let operation = |amount: i32, flags| [semaphore as i16, amount as i16, flags | NO_WAIT];
    let mut operations = vec![operation(-i32::from(value), 0)];
    while change != 0 {
        let part = change.clamp(-i32::from(i16::MAX), i16::MAX.into());
        let [up, down] = if part > 0 { [0, UNDO] } else { [UNDO, 0] };
        operations.extend([operation(part.abs(), up), operation(-part.abs(), down)]);
        change -= part;
    }
    operations.push(operation(value.into(), 0));
    operations
}

fn operating(set: i32, operations: &[[i16; 3]], script: &mut Script) -> Call {
    Call::new(libc::SYS_semop, [set as u64, script.bytes(bytemuck::cast_slice(operations)), operations.len() as u64])
}

impl SemaphoreSet {
    pub(super) fn capture(row: &Row) -> Result<Self> {
        let permissions = row.permissions("semid")?;
        let values = sys::semaphore_values(permissions.id, row.number("nsems")?, None)?;
        Ok(Self { permissions, creator: row.creator()?, values, was_used: row.number::<u64>("otime")? != 0 })
    }

    pub fn restore(&self, outside: &mut impl RestoreHost) -> Result<()> {
        let id = self.permissions.id;
        self.permissions.make(IpcKind::Semaphores, self.values.len(), Some(self.creator), outside)?;
        sys::semaphore_values(id, 0, Some(&self.values)).context("setting semaphores")?;
        if let Some(first) = self.values.first().filter(|_| self.was_used) {
            sys::operate(id, &shifting(0, *first, 0))?;
        }
        Ok(())
    }

    /// What a process will undo on this set. The calling thread must be in the sandbox's IPC namespace.
    pub fn adjustments(&self, site: &Site, tasks: &mut [Task]) -> Result<Vec<Adjustment>> {
        // An unused set has no adjustments. A search would leave an empty one, whose undoing marks the set as used.
        if !self.was_used {
            return Ok(Vec::new());
        }
        if let Some(found) = self.search(site, tasks)? {
            return Ok(found);
        }
        // It may have operated on the set before it lost the right to.
        let set_mode = |mode| {
            sys::ipc_status(IpcKind::Semaphores, self.permissions.id, |status| {
                status.mode = mode;
                true
            })
        };
        set_mode(0o666)?;
        let found = self.search(site, tasks);
        set_mode(self.permissions.mode)?;
        found?.context("it may not operate on a set of semaphores")
    }

    /// None if the process may not alter the set.
    fn search(&self, site: &Site, tasks: &mut [Task]) -> Result<Option<Vec<Adjustment>>> {
        // The least and the most that each adjustment can be.
        let mut bounds = vec![(i32::from(i16::MIN), i32::from(i16::MAX)); self.values.len()];
        loop {
            let open = (0..bounds.len()).filter(|index| bounds[*index].0 < bounds[*index].1).take(QUESTIONS_PER_BATCH);
            let mut batch = Batch::new(site);
            let ask = |index: usize| {
                // Zero is by far the likeliest, and takes two questions.
                let threshold = match bounds[index] {
                    (..0, 0..) => 0,
                    (0, _) => 1,
                    (least, most) => (least + most + 1).div_euclid(2),
                };
                let value = self.values[index];
                let mut operations = shifting(index as u16, value, i32::from(i16::MAX) + 1 - threshold);
                *operations.last_mut().expect("there are at least two") = [index as i16, -1, NO_WAIT];
                let call = operating(self.permissions.id, &operations, batch.script());
                (index, threshold, batch.on_thread(0).call(call))
            };
            let asked = Vec::from_iter(open.map(ask));
            if asked.is_empty() {
                break;
            }
            batch.run(tasks)?;
            for (index, threshold, ticket) in asked {
                match batch.result(ticket).err().and_then(|error| error.raw_os_error()) {
                    Some(libc::ERANGE) => bounds[index].0 = threshold,
                    Some(libc::EAGAIN) => bounds[index].1 = threshold - 1,
                    Some(libc::EACCES) => return Ok(None),
                    other => bail!("a question about a semaphore ended with {other:?}"),
                }
            }
        }

        let found = (0..).zip(&self.values).zip(bounds).filter(|(_, (amount, _))| *amount != 0);
        let set = self.permissions.id;
        Ok(Some(
            found
                .map(|((semaphore, &value), (amount, _))| Adjustment { set, semaphore, value, amount: amount as i16 })
                .collect(),
        ))
    }
}

impl Adjustment {
    /// Before the process has other threads, which then share its adjustments.
    pub fn restore(&self, script: &mut Script) -> Call {
        operating(self.set, &shifting(self.semaphore, self.value, self.amount.into()), script)
    }
}
