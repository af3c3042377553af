//! Takes the calls that a mediator can't answer by itself to the sandbox's warden.

use std::sync::{Arc, mpsc};

use anyhow::Result;
use coppice_checkpoint::Warden;
use coppice_sandbox::{Matter, Referred};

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
#[derive(Clone)]
pub struct Referrals(mpsc::Sender<(Arc<Warden>, Referred, Matter)>);

impl Referrals {
    /// Starts a thread that lasts as long as the process.
    pub fn start() -> Result<Self> {
        let (sender, queue) = mpsc::channel::<(Arc<Warden>, _, _)>();
        std::thread::Builder::new().name("referrals".into()).spawn(move || {
            for (warden, call, matter) in queue {
                let _ = std::thread::Builder::new().spawn(move || match matter {
                    Matter::Confining => warden.confine(Box::new(Call(call))),
                    Matter::Renaming(held) => {
                        warden.replace_folders(Box::new(Call(call)), &held.folders, || held.replace())
                    }
                });
            }
        })?;
        Ok(Self(sender))
    }

    pub fn to(&self, warden: Arc<Warden>) -> impl Fn(Referred, Matter) + Send + use<> {
        let sender = self.0.clone();
        move |call, matter| _ = sender.send((warden.clone(), call, matter))
    }
}
