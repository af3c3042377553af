//! Reads `/proc`. A step reads several files for each thread, so only the fields in use are parsed.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};

pub fn read_bytes(path: &str) -> io::Result<Vec<u8>> {
    // These files have no size, so `fs::read` would start with tiny reads.
    let mut bytes = Vec::with_capacity(4096);
    File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn read(path: &str) -> io::Result<String> {
    read_bytes(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// A file of `Name: value` lines, such as `status` or `fdinfo`.
pub struct Fields(String);

impl Fields {
    pub fn read(path: &str) -> io::Result<Self> {
        read(path).map(Self)
    }

    /// The `fdinfo` of a descriptor of this process.
    pub fn of_descriptor(fd: &impl AsRawFd) -> io::Result<Self> {
        Self::read(&format!("/proc/self/fdinfo/{}", fd.as_raw_fd()))
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.lines().filter_map(move |line| Some(line.strip_prefix(name)?.trim_start().strip_prefix(':')?.trim()))
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        self.all(name).next().with_context(|| format!("/proc has no field {name}"))
    }

    pub fn list<T: FromStr>(&self, name: &str) -> Result<Vec<T>> {
        self.text(name)?.split_ascii_whitespace().map(parse).collect()
    }

    /// The last number of the field, which for a process id is the innermost namespace's.
    pub fn number<T: FromStr>(&self, name: &str) -> Result<T> {
        parse(self.text(name)?.rsplit(['\t', ' ']).next().unwrap_or_default())
    }

    pub fn radix(&self, name: &str, radix: u32) -> Result<u64> {
        Ok(u64::from_str_radix(self.text(name)?, radix)?)
    }
}

pub fn parse<T: FromStr>(text: &str) -> Result<T> {
    text.parse().ok().with_context(|| format!("/proc gave {text:?} where a number belongs"))
}

/// A `stat` file, with its fields numbered as in proc_pid_stat(5).
pub struct Stat(Vec<String>);

impl Stat {
    pub fn read(id: i32) -> io::Result<Self> {
        Self::at(&format!("/proc/{id}/task/{id}/stat"))
    }

    /// Slower, since it adds up every thread's figures.
    pub fn of_process(pid: i32) -> io::Result<Self> {
        Self::at(&format!("/proc/{pid}/stat"))
    }

    fn at(path: &str) -> io::Result<Self> {
        let text = read(path)?;
        let after_name = text.rsplit(')').next().unwrap_or_default();
        Ok(Self(after_name.split_ascii_whitespace().map(str::to_owned).collect()))
    }

    pub fn field<T: FromStr>(&self, number: usize) -> Result<T> {
        parse(self.0.get(number - 3).map_or("", String::as_str))
    }
}

pub fn status(tid: i32) -> io::Result<Fields> {
    Fields::read(&format!("/proc/{tid}/status"))
}

pub fn numbers_in(folder: &str) -> io::Result<Vec<i32>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok()));
    }
    Ok(numbers)
}

/// The leader comes first. A process that is gone has none.
pub fn threads(pid: i32) -> Vec<i32> {
    numbers_in(&format!("/proc/{pid}/task")).unwrap_or_default()
}

/// The children of one thread, oldest first.
pub fn children(tid: i32) -> Vec<i32> {
    let listed = read(&format!("/proc/{tid}/task/{tid}/children")).unwrap_or_default();
    listed.split_ascii_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// A process as it is at the moment.
#[derive(Clone, Debug)]
pub struct Running {
    pub host_pid: i32,
    pub pid: i32,
    pub parent: i32,
    pub group: i32,
    pub state: char,
    pub threads: u32,
    pub resident_bytes: u64,
    pub command: String,
}

/// The CPU time of a sandbox's processes, with that of all which they have reaped.
pub fn cpu_time(init: i32) -> Duration {
    let ticks = |pid| {
        let stat = Stat::of_process(pid).ok()?;
        (14..=17).map(|field| stat.field::<u64>(field).ok()).sum::<Option<u64>>()
    };
    let pids = running(init).into_iter().map(|process| process.host_pid).chain([init]);
    Duration::from_millis(pids.filter_map(ticks).sum::<u64>() * 1000 / rustix::param::clock_ticks_per_second())
}

/// The processes under a sandbox's init, parents first, without stopping them.
pub fn running(init: i32) -> Vec<Running> {
    let describe = |host_pid, parent| -> Result<Running> {
        let status = status(host_pid)?;
        let arguments = read(&format!("/proc/{host_pid}/cmdline"))?.replace('\0', " ");
        let command = if arguments.is_empty() { status.text("Name")? } else { arguments.trim_end() };
        let kibibytes = status.text("VmRSS").map_or(Ok(0), |size| parse::<u64>(size.trim_end_matches(" kB")))?;
        Ok(Running {
            host_pid,
            pid: status.number("NSpid")?,
            parent,
            group: status.number("NSpgid")?,
            state: status.text("State")?.chars().next().unwrap_or('?'),
            threads: status.number("Threads")?,
            resident_bytes: kibibytes << 10,
            command: command.to_owned(),
        })
    };
    let mut found = Vec::new();
    let mut unvisited = vec![(init, 1)];
    while let Some((host_pid, pid)) = unvisited.pop() {
        for child in threads(host_pid).into_iter().flat_map(children).filter_map(|child| describe(child, pid).ok()) {
            unvisited.push((child.host_pid, child.pid));
            found.push(child);
        }
    }
    found
}
