use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anyhow::Result;
use coppice_trace::LogFailure;

use crate::wakeup::await_exit;

/// Each waits for the end of the process behind its pidfd, if it has one.
enum Cleanup {
    Remove(PathBuf, Option<Arc<OwnedFd>>),
    Drop(Box<dyn Send>, Option<Arc<OwnedFd>>),
}

/// Deletes the folders of ended machines, on a thread that nobody waits for.
#[derive(Clone)]
pub struct Cleaner {
    cleanups: mpsc::Sender<Cleanup>,
    trash: PathBuf,
}

impl Cleaner {
    pub fn start(trash: PathBuf) -> Result<Self> {
        let (cleanups, queue) = mpsc::channel();
        let left_over: Vec<_> = std::fs::read_dir(&trash).into_iter().flatten().flatten().collect();
        std::thread::Builder::new().name("cleaner".into()).stack_size(64 << 20).spawn(move || {
            for cleanup in queue {
                match cleanup {
                    Cleanup::Drop(thing, process) => {
                        process.inspect(|process| await_exit(process));
                        drop(thing);
                    }
                    Cleanup::Remove(folder, process) => {
                        process.inspect(|process| await_exit(process));
                        remove_folder(&folder);
                    }
                }
            }
        })?;
        let cleaner = Self { cleanups, trash };
        left_over.into_iter().for_each(|entry| cleaner.remove(entry.path(), None));
        Ok(cleaner)
    }

    fn send(&self, cleanup: Cleanup) {
        self.cleanups.send(cleanup).or_warn("clean up");
    }

    /// Deletes a folder, once the process behind a pidfd has ended.
    pub fn remove(&self, folder: PathBuf, after: Option<Arc<OwnedFd>>) {
        self.send(Cleanup::Remove(folder, after));
    }

    pub fn drop_after(&self, process: Arc<OwnedFd>, thing: impl Send + 'static) {
        self.send(Cleanup::Drop(Box::new(thing), Some(process)));
    }

    /// Deletes a folder whose name is needed at once. On a full disk its space is free on return too.
    pub fn remove_now_or_soon(&self, folder: &Path) {
        let aside = self.trash.join(jiff::Timestamp::now().as_nanosecond().to_string());
        match std::fs::create_dir_all(&self.trash).and_then(|()| std::fs::rename(folder, &aside)) {
            Ok(()) => self.remove(aside, None),
            Err(_) => remove_folder(folder),
        }
    }

    /// Waits for all that was asked so far.
    pub fn finish(&self) {
        let (done, is_done) = mpsc::channel::<()>();
        self.send(Cleanup::Drop(Box::new(done), None));
        // Nothing is ever sent, so this ends when the sender is dropped.
        is_done.iter().for_each(drop);
    }
}

fn remove_folder(folder: &Path) {
    match std::fs::remove_dir_all(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        removed => removed.or_warn(&format!("delete {}", folder.display())),
    }
}
