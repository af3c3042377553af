//! Sizes and lengths of time, as people write them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

use crate::Error;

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
