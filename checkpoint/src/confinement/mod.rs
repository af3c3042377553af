//! The seccomp filters and Landlock rules that threads put on themselves.
//!
//! Without root neither can be read back, and a filter could kill a process for an injected call. So each is installed
//! on its thread's behalf and noted as a *layer*. With every layer goes a filter that lets calls with the sandbox's pass
//! through, and answers one of them with the layer's number. The kernel hands that down to children, so any thread can
//! be asked what it is under.

mod install;
mod landlock;
mod reopen;

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{BorrowedFd, RawFd};

use anyhow::{Context, Result, ensure};
use coppice_trace::OsText;
pub use landlock::Ruleset;
use landlock::{Noted, Rulesets};
pub use reopen::reopen_under_rules;
use serde::{Deserialize, Serialize};

use crate::freeze::Task;
use crate::image::Image;
use crate::obstacle;
use crate::proc::Fields;
use crate::script::{Call, Script};

/// An error number, since that is how a filter answers.
pub type LayerId = u16;
const LAST_ID: LayerId = 4095;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layer<F> {
    below: Option<LayerId>,
    flags: u64,
    kind: Kind<F>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Kind<F> {
    /// Its instructions.
    Filter(Vec<u64>),
    Landlock(Ruleset<F>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layers<F = OsText>(BTreeMap<LayerId, Layer<F>>);

impl<F> Default for Layers<F> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<F> Layers<F> {
    /// The layers up to `top`, lowest first.
    fn under(&self, top: Option<LayerId>) -> Vec<(LayerId, &Layer<F>)> {
        let find = |id: LayerId| Some((id, self.0.get(&id)?));
        let mut layers: Vec<_> =
            std::iter::successors(top.and_then(find), |(_, layer)| find(layer.below?)).take(self.0.len()).collect();
        layers.reverse();
        layers
    }

    pub fn rulesets_under(&self, top: Option<LayerId>) -> impl Iterator<Item = LayerId> {
        self.under(top).into_iter().filter(|(_, layer)| matches!(layer.kind, Kind::Landlock(_))).map(|(id, _)| id)
    }

    pub fn rulesets(&self) -> impl Iterator<Item = (LayerId, &Ruleset<F>)> {
        self.0.iter().filter_map(|(id, layer)| match &layer.kind {
            Kind::Landlock(ruleset) => Some((*id, ruleset)),
            Kind::Filter(_) => None,
        })
    }

    /// Adds the calls that put a thread under the layers up to `top`.
    /// `rulesets` says under which numbers the thread has them open. All of its later calls need the pass.
    pub fn restore(
        &self,
        top: Option<LayerId>,
        pass: u64,
        rulesets: &BTreeMap<LayerId, RawFd>,
        script: &mut Script,
        calls: &mut Vec<Call>,
    ) {
        for (id, layer) in self.under(top) {
            if let Some(ruleset) = rulesets.get(&id) {
                calls.push(Call::new(libc::SYS_landlock_restrict_self, [*ruleset as u64, layer.flags]));
            }
            calls.push(layer.filter_call(id, pass, script));
        }
    }
}

impl<F> Layer<F> {
    fn filter_call(&self, id: LayerId, pass: u64, script: &mut Script) -> Call {
        let allow_all = [instruction(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW)];
        let (flags, program) = match &self.kind {
            Kind::Filter(program) => (self.flags, &program[..]),
            Kind::Landlock(_) => (libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW, &allow_all[..]),
        };
        let program = [&preamble(id, pass), program].concat();
        let address = script.bytes(bytemuck::cast_slice(&program));
        Call::new(
            libc::SYS_seccomp,
            [libc::SECCOMP_SET_MODE_FILTER.into(), flags, script.value([program.len() as u64, address])],
        )
    }
}

fn instruction(code: u32, if_so: u8, if_not: u8, value: u32) -> u64 {
    u64::from(code) | u64::from(if_so) << 16 | u64::from(if_not) << 24 | u64::from(value) << 32
}

const PREAMBLE_LENGTH: usize = 14;

fn preamble(id: LayerId, pass: u64) -> [u64; PREAMBLE_LENGTH] {
    const NUMBER: u32 = 0;
    const ABOVE_DESCRIPTOR: u32 = 52;
    const LAST_ARGUMENT: u32 = 56;
    let load = |offset| instruction(libc::BPF_LD | libc::BPF_ABS, 0, 0, offset);
    let compare = |value, if_so, if_not| instruction(libc::BPF_JMP | libc::BPF_JEQ, if_so, if_not, value);
    let verdict = |action| instruction(libc::BPF_RET, 0, 0, action);
    [
        // It is a step's stop that makes a sleeping thread call this. A signal stub asks its question with it too.
        load(NUMBER),
        compare(libc::SYS_restart_syscall as u32, 10, 0),
        compare(libc::SYS_mmap as u32, 0, 2),
        load(ABOVE_DESCRIPTOR),
        compare((pass >> 32) as u32, 7, 8),
        load(LAST_ARGUMENT),
        compare(pass as u32, 0, 6),
        load(LAST_ARGUMENT + 4),
        compare((pass >> 32) as u32, 0, 4),
        load(NUMBER),
        compare(question().number as u32, 0, 1),
        verdict(libc::SECCOMP_RET_ERRNO | u32::from(id)),
        verdict(libc::SECCOMP_RET_ALLOW),
        // A program may count on starting with zero.
        instruction(libc::BPF_LD | libc::BPF_IMM, 0, 0, 0),
    ]
}

/// The call that fails with the id of a thread's topmost layer.
/// Of filters that give the same kind of verdict, the newest decides.
pub fn question() -> Call {
    Call::new(libc::SYS_getppid, [])
}

pub fn top_layer(answer: std::io::Result<u64>) -> Option<LayerId> {
    answer.err()?.raw_os_error().map(|id| id as LayerId)
}

/// What a running sandbox's threads have confined themselves with.
#[derive(Default)]
pub struct Confinements {
    layers: Layers<Noted>,
    pub rulesets: Rulesets,
    /// Whether something was installed that the layers lack.
    is_incomplete: bool,
}

impl Confinements {
    pub fn restored(layers: &Layers, root: BorrowedFd) -> Result<Self> {
        let mut confinements = Self::default();
        for (id, layer) in &layers.0 {
            confinements.layers.0.insert(*id, layer.convert(|ruleset| confinements.rulesets.take_in(ruleset, root))?);
        }
        Ok(confinements)
    }

    pub fn note_unknown(&mut self) {
        self.is_incomplete = true;
    }

    /// Fails unless calls can be injected into these threads. `init` is the status of the sandbox's.
    pub fn check(&self, tasks: &[Task], init: &Fields) -> Result<()> {
        for task in tasks.iter().filter(|_| self.is_incomplete) {
            // Only a thread with this flag can have confined itself.
            let has_filter = task.status.text("Seccomp_filters")? != init.text("Seccomp_filters")?;
            let reason = "may have confined itself in a way that couldn't be followed, such as under a debugger";
            ensure!(!has_filter && task.status.number::<u8>("NoNewPrivs")? == 0, obstacle::lasting(reason));
        }
        Ok(())
    }

    /// Gives the image the layers that its threads are under. A failure comes with the process that it is about.
    pub fn capture(&self, image: &mut Image, root: BorrowedFd) -> Result<(), (usize, anyhow::Error)> {
        let mut layers = Layers::default();
        for (index, living) in
            image.processes.iter().enumerate().filter_map(|(index, each)| Some((index, each.living()?)))
        {
            let tops: HashSet<_> = living.threads.iter().map(|thread| thread.confinement).collect();
            for (id, layer) in tops.into_iter().flat_map(|top| self.layers.under(top)).collect::<BTreeMap<_, _>>() {
                // Each process would come back in a domain of its own, and its sockets in none.
                if matches!(&layer.kind, Kind::Landlock(ruleset) if ruleset.is_scoped())
                    && (layers.0.contains_key(&id) || image.files.has_abstract_socket())
                {
                    return Err((index, obstacle::held("a Landlock scope with other processes or sockets in it")));
                }
                let layer = layer.convert(|ruleset| self.rulesets.describe(ruleset, root));
                layers.0.insert(id, layer.map_err(|error| (index, error))?);
            }
        }
        image.confinement = layers;
        Ok(())
    }

    /// Gives a layer its number.
    /// Programs confine themselves in the same few ways again and again, so equal layers share a number.
    fn add(&mut self, layer: Layer<Noted>) -> Result<LayerId> {
        let known = self.layers.0.iter().find(|(_, known)| **known == layer).map(|(id, _)| *id);
        let id =
            known.or_else(|| (1..=LAST_ID).find(|id| !self.layers.0.contains_key(id))).context("too many layers")?;
        self.layers.0.insert(id, layer);
        Ok(id)
    }
}

impl<F> Layer<F> {
    fn convert<G>(&self, convert: impl FnOnce(&Ruleset<F>) -> Result<Ruleset<G>>) -> Result<Layer<G>> {
        let kind = match &self.kind {
            Kind::Filter(program) => Kind::Filter(program.clone()),
            Kind::Landlock(ruleset) => Kind::Landlock(convert(ruleset)?),
        };
        Ok(Layer { below: self.below, flags: self.flags, kind })
    }
}
