//! Reads `/proc/PID/maps` and the flags in `smaps`.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use coppice_trace::OsText;

use super::regions::advice;
use crate::{inventory, obstacle, proc};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub protection: u8,
    pub is_shared: bool,
    pub offset: u64,
    pub device: u64,
    pub inode: u64,
    pub name: OsText,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Maps(pub Vec<Mapping>);

fn parse(line: &[u8]) -> Option<Mapping> {
    let mut parts = line.splitn(6, |byte| *byte == b' ');
    let mut word = || std::str::from_utf8(parts.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), permissions, offset, (major, minor), inode) =
        (word()?.split_once('-')?, word()?, word()?, word()?.split_once(':')?, word()?);
    let bits = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
    Some(Mapping {
        range: hex(start)?..hex(end)?,
        protection: bits.iter().filter(|(letter, _)| permissions.contains(*letter)).map(|(_, bit)| *bit as u8).sum(),
        is_shared: permissions.ends_with('s'),
        offset: hex(offset)?,
        device: rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32),
        inode: inode.parse().ok()?,
        name: OsText::from_bytes(parts.next().unwrap_or_default().trim_ascii_start()),
    })
}

impl Mapping {
    pub fn is_named(&self, name: &str) -> bool {
        self.name.bytes() == name.as_bytes()
    }

    /// The name that `PR_SET_VMA` gave it.
    pub fn given_name(&self) -> Option<OsText> {
        let name = [&b"[anon:"[..], b"[anon_shmem:"].iter().find_map(|start| self.name.bytes().strip_prefix(*start))?;
        Some(OsText::from_bytes(name.strip_suffix(b"]")?))
    }

    pub fn is_libc_code(&self) -> bool {
        let name = self.name.path().file_name().unwrap_or_default().as_encoded_bytes();
        self.protection & libc::PROT_EXEC as u8 != 0
            && ["libc.so", "libc-2", "ld-musl"].iter().any(|start| name.starts_with(start.as_bytes()))
    }

    pub fn link(&self, pid: i32) -> String {
        format!("/proc/{pid}/map_files/{:x}-{:x}", self.range.start, self.range.end)
    }

    /// Whether the file was opened for writing, so that the mapping could be made writable.
    pub fn may_write(&self, pid: i32) -> bool {
        self.is_shared
            && (self.protection & libc::PROT_WRITE as u8 != 0
                || rustix::fs::lstat(self.link(pid)).map_or(true, |link| link.st_mode & libc::S_IWUSR != 0))
    }
}

impl Maps {
    pub fn read(pid: i32) -> Result<Self> {
        let mut maps = Self::parse(&proc::read_bytes(&format!("/proc/{pid}/maps"))?)?;
        // A line feed in a name is escaped, and a backslash isn't.
        for mapping in maps.0.iter_mut().filter(|mapping| mapping.name.bytes().contains(&b'\\')) {
            mapping.name = std::fs::read_link(mapping.link(pid))?.into();
        }
        Ok(maps)
    }

    /// Leaves names as the kernel has escaped them.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let mut mappings = Vec::new();
        for line in text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
            let mapping = parse(line).with_context(|| format!("unexpected mapping: {}", line.escape_ascii()))?;
            if !mapping.is_named("[vsyscall]") {
                mappings.push(mapping);
            }
        }
        Ok(Self(mappings))
    }

    pub fn named(&self, name: &str) -> Result<Range<u64>> {
        let found = self.0.iter().find(|mapping| mapping.is_named(name));
        found.map(|mapping| mapping.range.clone()).ok_or_else(|| obstacle::passing(format!("had no {name} mapping")))
    }

    pub fn calling_code(&self, program_start: u64) -> Vec<Range<u64>> {
        let code = || self.0.iter().filter(|mapping| mapping.protection & libc::PROT_EXEC as u8 != 0);
        let program = code().filter(|mapping| mapping.range.contains(&program_start));
        code().filter(|mapping| mapping.is_libc_code()).chain(program).map(|mapping| mapping.range.clone()).collect()
    }

    /// The advice of each mapping. This walks every page of the process, so it is read only when it may have changed.
    pub fn advice(&self, pid: i32) -> Result<Vec<u16>> {
        let text = proc::read(&format!("/proc/{pid}/smaps"))?;
        let lines = text.lines().filter_map(|line| line.strip_prefix("VmFlags:"));
        let mut all = Vec::new();
        for (mapping, flags) in self.0.iter().zip(lines) {
            let mut bits = advice::RESERVED;
            for flag in flags.split_ascii_whitespace().filter(|_| !super::kernel::owns(mapping)) {
                match flag {
                    "ht" => bail!(obstacle::held("memory from hugetlbfs")),
                    "io" | "pf" => bail!(obstacle::held(format!("device memory from {}", mapping.name))),
                    "nr" => bits &= !advice::RESERVED,
                    _ if inventory::is_mapping_flag_captured(flag) => bits |= advice::from_flag(flag),
                    _ => bail!(obstacle::held(format!("a mapping with the flag {flag}"))),
                }
            }
            all.push(bits);
        }
        Ok(all)
    }

    /// The mappings that have pages of the process's own, in memory or swapped out. That leaves out reservations.
    pub fn with_own_pages(pid: i32) -> Result<Vec<Range<u64>>> {
        let text = proc::read_bytes(&format!("/proc/{pid}/smaps"))?;
        let (mut found, mut current) = (Vec::new(), None);
        for line in text.split(|byte| *byte == b'\n') {
            match line.strip_prefix(b"Anonymous:").or(line.strip_prefix(b"Swap:")) {
                Some(size) => found.extend(current.take_if(|_| size.trim_ascii() != b"0 kB")),
                None => current = parse(line).map(|mapping| mapping.range).or(current),
            }
        }
        Ok(found)
    }
}
