//! Takes the calls that a mediator can't answer by itself to the sandbox's freezer.

use std::os::fd::AsFd;
use std::sync::Arc;

use coppice_checkpoint::{Freezer, Heard, patch_sigaction};
use coppice_sandbox::{Reason, Referred};

use crate::host_threads::HostThreads;

struct Call(Referred);

impl coppice_checkpoint::Referral for Call {
    fn thread(&self) -> i32 {
        self.0.thread()
    }

    fn restart(self: Box<Self>) {
        self.0.restart();
    }

    fn go_on(self: Box<Self>) {
        self.0.go_on();
    }
}

/// A mediator can't start the threads for these itself, since they would have the sandbox's root as theirs.
pub fn refer_to(freezer: Arc<Freezer>, outside: HostThreads) -> impl Fn(Referred, Reason) + Send {
    move |call, reason| {
        if let Reason::SettingAction(Some(process)) = &reason
            && patch_sigaction(process.as_fd(), call.site(), call.arguments()[1]).is_ok()
        {
            return call.go_on();
        }
        if let Reason::Noting { process, inode } = reason {
            let heard =
                Heard { thread: call.thread(), process, number: call.number(), arguments: call.arguments(), inode };
            return match freezer.note(&heard) {
                Ok(()) => call.go_on(),
                Err(errno) => call.fail(errno),
            };
        }
        let freezer = freezer.clone();
        outside.spawn("referral", move || match reason {
            Reason::Confining => freezer.confine(Box::new(Call(call))),
            Reason::SettingAction(_) => freezer.set_action(Box::new(Call(call))),
            Reason::Noting { .. } => unreachable!("it was answered above"),
            Reason::Mapping => freezer.map_afresh(Box::new(Call(call))),
            Reason::Changing(maps) => freezer.renew_maps(Box::new(Call(call)), &maps.path, || maps.note_renewed()),
            Reason::Renaming(held) => freezer.replace_folders(Box::new(Call(call)), &held.folders, || held.replace()),
        });
    }
}
