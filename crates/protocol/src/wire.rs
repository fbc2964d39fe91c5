//! Framing: a 32-bit big-endian length, a kind byte, and the body.
//!
//! Kind 0 is a JSON message. Kind 1 is log: a 64-bit offset into the attached run's log, then bytes.

use std::{io, marker::PhantomData};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Serialize, de::DeserializeOwned};
use spotrunner_job::Assignment;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

use crate::{FromAgent, ToAgent};

/// The most log bytes in one frame.
pub const LARGEST_LOG_FRAME: usize = 60 * 1024;
/// Builders are untrusted, so this is all the memory that one of their frames can claim.
const LARGEST_FROM_AGENT: usize = 64 * 1024;
const LARGEST_TO_AGENT: usize = 64 * 1024 * 1024;
/// For what joins an assignment after it was measured: its cache URLs, and the message around it.
const ASSIGNMENT_MARGIN: usize = 4 * 1024 * 1024;
const MESSAGE: u8 = 0;
const LOG: u8 = 1;

#[derive(Clone, Debug, PartialEq)]
pub enum Frame<M> {
    Message(M),
    Log { offset: u64, bytes: Bytes },
}

#[derive(Debug, thiserror::Error)]
pub enum WireError {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Says where but not what, since the text may hold a secret.
    #[error("malformed frame: {0}")]
    Malformed(String),
}

/// A codec that reads frames of `In` and writes frames of anything.
pub struct Wire<In> {
    lengths: LengthDelimitedCodec,
    incoming: PhantomData<fn() -> In>,
}

impl Wire<FromAgent> {
    pub fn for_manager() -> Self {
        Self::reading_at_most(LARGEST_FROM_AGENT)
    }
}

impl Wire<ToAgent> {
    pub fn for_agent() -> Self {
        Self::reading_at_most(LARGEST_TO_AGENT)
    }
}

impl<In> Wire<In> {
    fn reading_at_most(bytes: usize) -> Self {
        Self { lengths: LengthDelimitedCodec::builder().max_frame_length(bytes).new_codec(), incoming: PhantomData }
    }
}

impl<In: DeserializeOwned> Decoder for Wire<In> {
    type Item = Frame<In>;
    type Error = WireError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Frame<In>>, WireError> {
        let frame = self.lengths.decode(buffer).map_err(|error| WireError::Malformed(error.to_string()))?;
        let Some(mut frame) = frame else { return Ok(None) };
        match frame.try_get_u8() {
            Ok(MESSAGE) => serde_json::from_slice(&frame)
                .map(|message| Some(Frame::Message(message)))
                .map_err(|error| WireError::Malformed(format!("unreadable message at byte {}", error.column()))),
            Ok(LOG) if frame.len() >= 8 => Ok(Some(Frame::Log { offset: frame.get_u64(), bytes: frame.freeze() })),
            _ => Err(WireError::Malformed("unknown kind".into())),
        }
    }
}

impl<In, Out: Serialize> Encoder<Frame<Out>> for Wire<In> {
    type Error = WireError;

    fn encode(&mut self, frame: Frame<Out>, buffer: &mut BytesMut) -> Result<(), WireError> {
        let start = buffer.len();
        buffer.put_u32(0);
        match frame {
            Frame::Message(message) => {
                buffer.put_u8(MESSAGE);
                serde_json::to_writer(buffer.writer(), &message).map_err(io::Error::from)?;
            }
            Frame::Log { offset, bytes } => {
                buffer.put_u8(LOG);
                buffer.put_u64(offset);
                buffer.put(bytes);
            }
        }
        let length = u32::try_from(buffer.len() - start - 4).map_err(io::Error::other)?;
        buffer[start..start + 4].copy_from_slice(&length.to_be_bytes());
        Ok(())
    }
}

/// An agent drops the connection at a larger frame, which would look like the builder's fault.
pub fn fits_a_frame(assignment: &Assignment) -> bool {
    serde_json::to_writer(Room(LARGEST_TO_AGENT - ASSIGNMENT_MARGIN), assignment).is_ok()
}

/// Takes this many bytes, and keeps none.
struct Room(usize);

impl io::Write for Room {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::FileTooLarge)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
