//! A tar file that holds an image's parts, or else its files.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_trace::{Id, OsText, Writer, directory};

use crate::UnpackContext;
use crate::digest::Counted;
use crate::layer::{self, BUFFER_BYTES};
use crate::manifest::{Blobs, INDEX, SAVED};

const BLOCK: u64 = 512;

pub struct Archive {
    file: File,
    members: HashMap<PathBuf, Range<u64>>,
    /// `docker save` links a layer that comes twice.
    links: HashMap<PathBuf, OsText>,
}

struct Member<'a>(&'a File, Range<u64>);

impl Read for Member<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = buffer.len().min((self.1.end - self.1.start) as usize);
        self.0.read_at(&mut buffer[..most], self.1.start).inspect(|count| self.1.start += *count as u64)
    }
}

fn rooted(path: &Path) -> PathBuf {
    Path::new("/").join(path).components().collect()
}

/// The file itself, unless it is compressed.
fn plain(path: &Path, context: &mut UnpackContext) -> Result<File> {
    let (file, mut copy) = (File::open(path)?, tempfile::tempfile_in(context.scratch)?);
    let total = file.metadata()?.len();
    let progress = &mut |done| (context.progress)(done, Some(total));
    let (mut source, true) = layer::decompressed(Counted::new(Member(&file, 0..total), progress))? else {
        return Ok(file.try_clone()?);
    };
    let mut buffered = io::BufWriter::with_capacity(BUFFER_BYTES, &copy);
    match io::copy(&mut source, &mut buffered).and_then(|_| buffered.flush()) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => anyhow::bail!("the archive is cut short"),
        copied => copied.context("decompressing it")?,
    }
    drop(buffered);
    copy.rewind()?;
    Ok(copy)
}

impl Archive {
    pub fn open(path: &Path, context: &mut UnpackContext) -> Result<Self> {
        let file = plain(path, context)?;
        let (length, mut members, mut links, mut end) = (file.metadata()?.len(), HashMap::new(), HashMap::new(), 0);
        let cut_short = || format!("the archive is cut short, at {length} bytes");
        for entry in tar::Archive::new(&file).entries_with_seek()? {
            let mut entry = entry.map_err(|_| match end {
                0 => anyhow::anyhow!("it is no tar archive"),
                _ if length - end < 4 * BLOCK => anyhow::anyhow!(cut_short()),
                _ => anyhow::anyhow!("the archive is damaged or cut short, after byte {end}"),
            })?;
            let (name, start) = (rooted(&entry.path()?), entry.raw_file_position());
            let size =
                if entry.header().entry_type().is_gnu_sparse() { entry.header().entry_size()? } else { entry.size() };
            end = start.saturating_add(size);
            ensure!(end <= length, cut_short());
            // Its bytes aren't in one piece. Only a root can have such a file, and that is read entry by entry.
            if crate::sparse::Sparse::of(&mut entry)?.is_some() {
                continue;
            }
            match entry.link_name()? {
                Some(target) if entry.header().entry_type().is_hard_link() => {
                    drop(links.insert(name, rooted(&target).into()))
                }
                Some(target) => drop(links.insert(name, (*target).into())),
                None => drop(members.insert(name, start..end)),
            }
        }
        ensure!(end > 0, "it is no tar archive");
        // Only its last blocks of zeros tell a whole one from one that is cut between two entries.
        ensure!(end.next_multiple_of(BLOCK) + BLOCK <= length, cut_short());
        Ok(Self { file, members, links })
    }

    pub fn is_an_image(&self) -> bool {
        let has = |name: &str| self.members.contains_key(&rooted(name.as_ref()));
        (has(SAVED) || has(INDEX)) && !has("etc") && !has("usr")
    }

    pub fn as_root(&self, writer: &mut Writer, context: &mut UnpackContext) -> Result<(Id, u64)> {
        let total = self.file.metadata()?.len();
        let progress = &mut |done| (context.progress)(done, Some(total));
        layer::apply(Counted::new(Member(&self.file, 0..total), progress), writer, directory::empty())
    }
}

impl Blobs for Archive {
    fn file(&self, path: &Path) -> Result<Option<Box<dyn Read + '_>>> {
        let path = directory::resolve(path, |path| Ok(self.links.get(path).cloned()))?;
        Ok(self.members.get(&path).map(|range| Box::new(Member(&self.file, range.clone())) as _))
    }
}
