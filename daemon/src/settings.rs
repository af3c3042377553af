//! What a user can set for a whole store.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use coppice_machine::Engine;
use coppice_runtime::{Error, parse_duration, parse_size};
use coppice_trace::Store;
use jiff::SignedDuration;
use tracing::Level;

use crate::log;
use crate::space::Space;

const UNLIMITED: &str = "unlimited";

#[derive(Clone, Copy)]
pub struct Settings {
    pub idle_after: Option<Duration>,
    pub keep_abandoned: Option<Duration>,
    pub layer_cache: Option<u64>,
    min_free: u64,
    pub output_limit: Option<u64>,
    pub quota: Option<u64>,
    pub warm_memory: Option<u64>,
    log_level: Level,
}

pub enum Value<'a> {
    Level(&'a mut Level),
    /// A size that can't be unlimited.
    Bytes(&'a mut u64),
    Size(&'a mut Option<u64>),
    Time(&'a mut Option<Duration>),
}

impl Value<'_> {
    pub fn set(self, text: &str) -> Result<(), Error> {
        let limit = Some(text).filter(|text| *text != UNLIMITED);
        match self {
            Self::Level(level) => {
                let named = log::LEVELS.into_iter().find(|each| each.as_str().eq_ignore_ascii_case(text.trim()));
                *level = named
                    .ok_or_else(|| Error::invalid(format!("{text:?} is not a level: error, warn, info or debug")))?;
            }
            Self::Bytes(bytes) => *bytes = parse_size(text)?,
            Self::Size(size) => *size = limit.map(parse_size).transpose()?,
            Self::Time(time) => *time = limit.map(parse_duration).transpose()?,
        }
        Ok(())
    }

    pub fn text(&self) -> String {
        let text = match self {
            Self::Level(level) => Some(level.as_str().to_lowercase()),
            Self::Bytes(bytes) => Some(ByteSize(**bytes).to_string()),
            Self::Size(size) => size.map(|bytes| ByteSize(bytes).to_string()),
            Self::Time(time) => {
                time.and_then(|time| SignedDuration::try_from(time).ok()).map(|time| format!("{time:#}"))
            }
        };
        text.unwrap_or_else(|| UNLIMITED.to_owned())
    }
}

impl Settings {
    pub fn load(store: &Store) -> Result<Self> {
        let machine = rustix::system::sysinfo();
        let disk = rustix::fs::statvfs(store.folder()).map(|disk| disk.f_blocks * disk.f_frsize)?;
        let mut settings = Self {
            layer_cache: Some((disk / 10).min(20 << 30)),
            min_free: (disk / 20).min(2 << 30),
            idle_after: Some(Duration::from_mins(10)),
            keep_abandoned: Some(Duration::from_hours(7 * 24)),
            output_limit: Some(1 << 30),
            quota: None,
            log_level: Level::INFO,
            warm_memory: Some(machine.totalram * u64::from(machine.mem_unit) / 4),
        };
        for (name, value, _) in settings.each() {
            store.refs(|refs| refs.setting(name))?.map_or(Ok(()), |text| value.set(&text))?;
        }
        Ok(settings)
    }

    /// Hands each setting to the part that keeps its own copy.
    pub fn put_in_force(&self, engine: &Engine, space: &Space) {
        space.set_min_free(self.min_free);
        engine.store.set_quota(self.quota);
        engine.pool.set_memory_limit(self.warm_memory);
        log::set_level(self.log_level);
    }

    /// Each setting's name, value and meaning.
    pub fn each(&mut self) -> [(&'static str, Value<'_>, &'static str); 8] {
        use Value::{Size, Time};
        [
            ("idle-after", Time(&mut self.idle_after), "When an idle branch goes to disk, and an idle daemon leaves"),
            ("keep-abandoned", Time(&mut self.keep_abandoned), "How long what a rollback or discard left is kept"),
            ("layer-cache", Size(&mut self.layer_cache), "How much disk the files that forks mount may keep"),
            ("log-level", Value::Level(&mut self.log_level), "How much the daemon logs: error, warn, info or debug"),
            ("min-free", Value::Bytes(&mut self.min_free), "With less of the disk free, runs pause"),
            ("output-limit", Size(&mut self.output_limit), "How much one command may print"),
            ("quota", Size(&mut self.quota), "How much all steps together may take on disk"),
            ("warm-memory", Size(&mut self.warm_memory), "How much memory is kept ready for forks"),
        ]
    }
}
