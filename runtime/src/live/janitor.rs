//! Deletes the folders of ended sandboxes, on a thread that nobody waits for.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anyhow::Result;

enum Chore {
    /// Once this process has ended.
    Remove(PathBuf, Option<Arc<OwnedFd>>),
    Drop(Box<dyn Send>, Option<Arc<OwnedFd>>),
}

#[derive(Clone)]
pub struct Janitor {
    chores: mpsc::Sender<Chore>,
    trash: PathBuf,
}

impl Janitor {
    pub fn start(trash: PathBuf) -> Result<Self> {
        let (chores, queue) = mpsc::channel();
        let left_over: Vec<_> = std::fs::read_dir(&trash).into_iter().flatten().flatten().collect();
        left_over.into_iter().for_each(|entry| _ = chores.send(Chore::Remove(entry.path(), None)));
        std::thread::Builder::new().name("janitor".into()).stack_size(64 << 20).spawn(move || {
            for chore in queue {
                match chore {
                    Chore::Drop(thing, process) => {
                        process.inspect(|process| super::await_exit(process));
                        drop(thing);
                    }
                    Chore::Remove(folder, process) => {
                        process.inspect(|process| super::await_exit(process));
                        let _ = std::fs::remove_dir_all(folder);
                    }
                }
            }
        })?;
        Ok(Self { chores, trash })
    }

    pub fn remove(&self, folder: PathBuf, after: Option<Arc<OwnedFd>>) {
        let _ = self.chores.send(Chore::Remove(folder, after));
    }

    pub fn drop_after(&self, process: Arc<OwnedFd>, thing: impl Send + 'static) {
        let _ = self.chores.send(Chore::Drop(Box::new(thing), Some(process)));
    }

    /// The name is free on return. On a full disk, so is the space.
    pub fn remove_now_or_soon(&self, folder: &Path) {
        let aside = self.trash.join(jiff::Timestamp::now().as_nanosecond().to_string());
        match std::fs::create_dir_all(&self.trash).and_then(|()| std::fs::rename(folder, &aside)) {
            Ok(()) => self.remove(aside, None),
            Err(_) => drop(std::fs::remove_dir_all(folder)),
        }
    }

    /// Waits for all that was asked so far.
    pub fn finish(&self) {
        let (done, is_done) = mpsc::channel::<()>();
        let _ = self.chores.send(Chore::Drop(Box::new(done), None));
        let _ = is_done.recv();
    }
}
