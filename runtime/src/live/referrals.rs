//! Takes the calls that a mediator can't answer by itself to the sandbox's warden.

use std::os::fd::AsFd;
use std::sync::Arc;

use coppice_checkpoint::{Warden, patch_sigaction};
use coppice_sandbox::{Matter, Referred};

use crate::outside::Outside;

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
pub fn refer_to(warden: Arc<Warden>, outside: Outside) -> impl Fn(Referred, Matter) + Send {
    move |call, matter| {
        if let Matter::SettingAction(Some(process)) = &matter
            && patch_sigaction(process.as_fd(), call.site(), call.arguments()[1]).is_ok()
        {
            return call.go_on();
        }
        let warden = warden.clone();
        outside.spawn("referral", move || match matter {
            Matter::Confining => warden.confine(Box::new(Call(call))),
            Matter::SettingAction(_) => warden.set_action(Box::new(Call(call))),
            Matter::Mapping => warden.map_afresh(Box::new(Call(call))),
            Matter::Changing(maps) => warden.renew_maps(Box::new(Call(call)), &maps.path, || maps.note_renewed()),
            Matter::Renaming(held) => warden.replace_folders(Box::new(Call(call)), &held.folders, || held.replace()),
        });
    }
}
