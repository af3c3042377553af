use serde::{Deserialize, Serialize};

use crate::{Content, Id, OsText};

/// Trees are walked by recursion, so their depth is bounded.
pub const MAX_DEPTH: usize = 1024;

/// Where the files of a branch with services have a folder for each.
pub const SERVICES_FOLDER: &str = "/.coppice/services";

/// What a name in a directory stands for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub meta: Meta,
    pub kind: Kind,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    /// Permission bits, without the file type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds since the epoch.
    pub mtime: (i64, u32),
    /// Sorted by name.
    pub xattrs: Vec<(OsText, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File {
        content: Content,
        link: Option<HardLink>,
    },
    /// The host's folder of the same path shows through, unless this directory or one above it is opaque.
    Directory {
        entries: Id,
        opaque: bool,
    },
    Symlink(OsText),
    Fifo,
    Socket,
    /// Hides what the host has at this path.
    Whiteout,
}

/// Equal nodes with a `HardLink` are one file under several names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HardLink {
    pub group: u64,
    /// 0 for a file of an image, whose names part at the first write, as they do in a container.
    pub names: u32,
}

/// A user with a primary group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    /// This process's effective ids.
    pub fn current() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), gid: rustix::process::getegid().as_raw() }
    }
}

impl Meta {
    pub fn owned_by(self, owner: Option<Owner>) -> Self {
        let Owner { uid, gid } = owner.unwrap_or(Owner { uid: self.uid, gid: self.gid });
        Self { uid, gid, ..self }
    }
}

impl HardLink {
    pub fn new(identity: &[u8], names: u32) -> Self {
        Self { group: Id::of(identity).prefix(), names }
    }
}

impl Node {
    #[cfg(feature = "store")]
    pub fn empty_folder(meta: Meta) -> Self {
        Self { meta, kind: Kind::Directory { entries: crate::directory::empty(), opaque: false } }
    }

    pub fn whiteout() -> Self {
        Self { meta: Meta::default(), kind: Kind::Whiteout }
    }

    /// The entries, if this is a directory.
    pub fn entries(&self) -> Option<Id> {
        match self.kind {
            Kind::Directory { entries, .. } => Some(entries),
            _ => None,
        }
    }

    pub fn content(&self) -> Option<Content> {
        match self.kind {
            Kind::File { content, .. } => Some(content),
            _ => None,
        }
    }

    pub fn is_opaque(&self) -> bool {
        matches!(self.kind, Kind::Directory { opaque: true, .. })
    }

    /// The type and permission bits, as `stat` gives them.
    pub fn st_mode(&self) -> u32 {
        use rustix::fs::FileType;
        let kind = match self.kind {
            Kind::File { .. } => FileType::RegularFile,
            Kind::Directory { .. } => FileType::Directory,
            Kind::Symlink(_) => FileType::Symlink,
            Kind::Fifo => FileType::Fifo,
            Kind::Socket => FileType::Socket,
            Kind::Whiteout => FileType::CharacterDevice,
        };
        kind.as_raw_mode() | self.meta.mode
    }

    /// Whether a person would call the two the same: type, permissions and bytes, but not times or owners.
    pub fn looks_like(&self, other: &Self) -> bool {
        self.st_mode() == other.st_mode()
            && match (&self.kind, &other.kind) {
                (Kind::Symlink(ours), Kind::Symlink(theirs)) => ours == theirs,
                _ => self.content() == other.content(),
            }
    }
}

/// Whether this process is root, in a namespace that has other users too.
pub fn has_other_users() -> bool {
    static HAS_OTHERS: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let map = std::fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        rustix::process::geteuid().is_root() && !matches!(Vec::from_iter(map.split_ascii_whitespace())[..], [_, _, "1"])
    });
    *HAS_OTHERS
}
