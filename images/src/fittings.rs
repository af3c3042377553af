//! What a runtime adds to an image, and what it needs of one.

use std::path::Path;

use anyhow::{Result, ensure};
use coppice_trace::{Id, Kind, Meta, Node, Objects, Writer, directory};
use serde_json::{Map, Value};

use crate::tree::Tree;

/// A branch has its own of these.
pub const SYSTEM_FOLDERS: [&str; 3] = ["proc", "sys", "dev"];
const HOSTS: &str = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n";
/// Where a sandbox has the settings that apt needs there: with only one user, it must stay root.
const APT_SETTINGS: &str = "/dev/coppice/apt.conf";

/// The folders that an image's settings name, and that a container has whether or not the image does.
pub fn folders_of(workdir: &str, config: &Map<String, Value>) -> Vec<String> {
    let volumes = config.get("Volumes").and_then(Value::as_object).into_iter().flat_map(Map::keys);
    volumes.cloned().chain([workdir.to_owned()]).collect()
}

pub fn add(tree: &mut Tree, writer: &mut Writer, folders: &[String]) -> Result<()> {
    for name in SYSTEM_FOLDERS {
        let path = Path::new("/").join(name);
        tree.remove(writer, &path).and_then(|()| tree.make_folder(writer, &path))?;
    }
    for scratch in ["/dev/shm", "/tmp"].map(Path::new) {
        if tree.node(writer, scratch)?.is_none() {
            tree.put(writer, scratch, Node::empty_folder(Meta { mode: 0o1777, ..Meta::default() }))?;
        }
    }
    folders.iter().try_for_each(|folder| tree.make_folder(writer, folder.as_ref()))?;

    let hosts = tree.resolve(writer, "/etc/hosts".as_ref())?;
    let own = tree.node(writer, &hosts)?.and_then(|node| node.content()).filter(|content| content.size < 1 << 20);
    let own = own.map(|content| content.read(writer)).transpose()?.unwrap_or_default();
    // A build's base has had its fittings already.
    let lines = [HOSTS.as_bytes(), own.strip_prefix(HOSTS.as_bytes()).unwrap_or(&own)].concat();
    tree.put_file(writer, "/etc/hosts".as_ref(), &lines)?;
    tree.put_file(writer, "/etc/hostname".as_ref(), b"localhost\n")?;
    if tree.node(writer, "/etc/apt/apt.conf.d".as_ref())?.is_some_and(|node| node.entries().is_some()) {
        let link = Node { meta: Meta { mode: 0o777, ..Meta::default() }, kind: Kind::Symlink(APT_SETTINGS.into()) };
        tree.put(writer, "/etc/apt/apt.conf.d/99coppice".as_ref(), link)?;
    }
    Ok(())
}

/// Fails if an image is for another processor. It goes by the shell, since a root folder has no configuration, and one
/// that is built by hand may be wrong.
pub fn check_architecture(objects: &impl Objects, files: Id) -> Result<()> {
    let Some(shell) = directory::follow(objects, files, "/bin/sh".as_ref())?.1.and_then(|node| node.content()) else {
        return Ok(());
    };
    let start = shell.chunks(objects)?.first().map(|(_, id)| objects.get(*id)).transpose()?.unwrap_or_default();
    let Some([0x7f, b'E', b'L', b'F', .., low, high]) = start.get(..20) else { return Ok(()) };
    let name = match u16::from_le_bytes([*low, *high]) {
        3 => "32-bit x86".to_owned(),
        40 => "arm".to_owned(),
        62 => "amd64".to_owned(),
        183 => "arm64".to_owned(),
        243 => "riscv".to_owned(),
        other => format!("the ELF machine {other}"),
    };
    let [ours, _] = coppice_trace::Architecture::HOST.names();
    ensure!(name == ours, "its /bin/sh is for {name}, and this machine is {ours}");
    Ok(())
}
