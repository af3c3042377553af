//! What a user can set for a whole store.

use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use coppice_trace::Store;
use jiff::{SignedDuration, Span, SpanRelativeTo};

use crate::Error;
use crate::api::{Configure, Setting};
use crate::runtime::{Caller, Runtime};

const UNLIMITED: &str = "unlimited";

#[derive(Clone, Copy)]
pub struct Settings {
    pub idle_after: Option<Duration>,
    pub keep_abandoned: Option<Duration>,
    pub output_limit: Option<u64>,
    pub quota: Option<u64>,
    pub warm_memory: Option<u64>,
}

enum Value<'a> {
    Size(&'a mut Option<u64>),
    Time(&'a mut Option<Duration>),
}

/// Reads a size such as `512M`, in which every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, Error> {
    let size = parse_size::Config::new().with_binary().parse_size(text.trim());
    size.map_err(|_| Error::invalid(format!("{text:?} is not a size, such as 512M or 2G")))
}

/// Reads a length of time such as `90s` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let span = if text.trim() == "0" { Ok(Span::new()) } else { text.trim().parse::<Span>() };
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours())?.try_into());
    duration.map_err(|_| Error::invalid(format!("{text:?} is not a length of time, such as 90s, 5m or 7d")))
}

impl Value<'_> {
    fn set(self, text: &str) -> Result<(), Error> {
        let limit = Some(text).filter(|text| *text != UNLIMITED);
        match self {
            Self::Size(size) => *size = limit.map(parse_size).transpose()?,
            Self::Time(time) => *time = limit.map(parse_duration).transpose()?,
        }
        Ok(())
    }

    fn text(&self) -> String {
        let text = match self {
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
        let mut settings = Self {
            idle_after: Some(Duration::from_mins(10)),
            keep_abandoned: Some(Duration::from_hours(7 * 24)),
            output_limit: Some(1 << 30),
            quota: None,
            warm_memory: Some(machine.totalram * u64::from(machine.mem_unit) / 4),
        };
        for (name, value, _) in settings.each() {
            store.refs(|refs| refs.setting(name))?.map_or(Ok(()), |text| value.set(&text))?;
        }
        Ok(settings)
    }

    fn each(&mut self) -> [(&'static str, Value<'_>, &'static str); 5] {
        use Value::{Size, Time};
        [
            ("idle-after", Time(&mut self.idle_after), "When an idle branch goes to disk, and an idle daemon leaves"),
            ("keep-abandoned", Time(&mut self.keep_abandoned), "How long gc keeps what a rollback or discard left"),
            ("output-limit", Size(&mut self.output_limit), "How much one command may print"),
            ("quota", Size(&mut self.quota), "How much all steps together may take on disk"),
            ("warm-memory", Size(&mut self.warm_memory), "How much memory is kept ready for forks"),
        ]
    }
}

impl Runtime {
    pub fn configure(&self, Configure { name, value }: Configure, _: &dyn Caller) -> Result<Vec<Setting>> {
        let mut settings = self.settings.lock();
        if let Some(name) = &name {
            let mut trial = *settings;
            let names = trial.each().map(|(name, ..)| name).join(", ");
            let Some((_, place, _)) = trial.each().into_iter().find(|(known, ..)| known == name) else {
                bail!(
                    Error::invalid(format!("there is no setting {name:?}")).hint(format!("the settings are {names}"))
                );
            };
            if let Some(text) = value.as_deref() {
                let text = Some(text).filter(|text| *text != "default");
                text.map_or(Ok(()), |text| place.set(text))?;
                self.store.update_refs(|refs| refs.set_setting(name, text))?;
                *settings = Settings::load(&self.store)?;
                self.store.set_quota(settings.quota);
            }
        } else if value.is_some() {
            bail!(Error::invalid("a value needs the name of its setting"));
        }
        let wanted = settings.each().into_iter().filter(|(known, ..)| name.as_ref().is_none_or(|name| name == known));
        Ok(wanted
            .map(|(name, value, about)| Setting { name: name.to_owned(), value: value.text(), about: about.to_owned() })
            .collect())
    }
}
