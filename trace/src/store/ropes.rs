//! Stores and reads a [`Rope`]: in pieces, so that the start which several have in common is stored once.

use serde::{Deserialize, Serialize};

use crate::codec::{Encoding, Format};
use crate::{Content, Id, Objects, Result, Rope, Writer};

/// Its bytes are those of the knots that it names, and then its own.
#[derive(Serialize, Deserialize)]
pub struct Knot {
    pub before: Vec<Id>,
    pub content: Option<Content>,
}

impl Format for Knot {
    const NAME: &'static str = "rope";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Binary(*b"CPrp");
}

#[doc(hidden)]
impl Rope {
    /// The bytes are all pieces of all strands, in order. A strand that starts with the same pieces as one that is
    /// stored costs only its further ones.
    pub fn store(writer: &mut Writer, strands: &[Vec<&[u8]>]) -> Result<Self> {
        let mut ends = Vec::new();
        for strand in strands {
            let mut last = None;
            for piece in strand.iter().filter(|piece| !piece.is_empty()) {
                let content = Some(Content::store(writer, piece)?);
                last = Some(writer.save(&Knot { before: last.into_iter().collect(), content })?);
            }
            ends.extend(last);
        }
        let size = strands.iter().flatten().map(|piece| piece.len() as u64).sum();
        Ok(Self { size, id: writer.save(&Knot { before: ends, content: None })? })
    }

    pub fn read(&self, objects: &impl Objects) -> Result<Vec<u8>> {
        let (mut due, mut pieces) = (vec![self.id], Vec::new());
        while let Some(id) = due.pop() {
            let knot: Knot = objects.load(id)?;
            pieces.extend(knot.content);
            due.extend(knot.before);
        }
        let mut bytes = Vec::new();
        pieces.iter().rev().try_for_each(|piece| piece.copy_to(objects, &mut bytes))?;
        Ok(bytes)
    }
}
