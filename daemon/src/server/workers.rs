//! A fresh thread for each operation. One is started ahead, since that takes a good part of a fork's time.

use std::sync::mpsc;

use coppice_machine::STACK_BYTES;
use parking_lot::Mutex;

type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Workers(Mutex<Option<mpsc::Sender<Work>>>);

fn start() -> std::io::Result<mpsc::Sender<Work>> {
    let (sender, work) = mpsc::channel::<Work>();
    std::thread::Builder::new().name("operation".into()).stack_size(STACK_BYTES).spawn(move || {
        coppice_checkpoint::declare_thread_short_lived();
        work.recv().map(|work| work())
    })?;
    Ok(sender)
}

impl Workers {
    pub fn run(&self, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let spare = self.0.lock().take();
        spare.map_or_else(start, Ok)?.send(Box::new(work)).map_err(|_| std::io::Error::other("its thread has ended"))
    }

    /// A thread inherits namespaces, so this must not be called from one of the workers.
    pub fn restock(&self) {
        let mut spare = self.0.lock();
        if spare.is_none() {
            *spare = start().ok();
        }
    }
}
