//! What manager and agent read from each other. The input is tried as a stream, and with each line as one frame.

use bytes::BytesMut;
use serde::{Serialize, de::DeserializeOwned};
use spotrunner_protocol::Wire;
use tokio_util::codec::{Decoder, Encoder};

pub fn check(input: &[u8]) {
    let frame = |line: &[u8]| {
        // A line of JSON goes without its kind.
        let kind: &[u8] = if line.starts_with(b"{") { &[0] } else { &[] };
        [&((kind.len() + line.len()) as u32).to_be_bytes(), kind, line].concat()
    };
    let framed: Vec<_> = input.split(|byte| *byte == b'\n').flat_map(frame).collect();
    for stream in [input, &framed] {
        let most_held = check_stream(stream, Wire::for_manager);
        assert!(most_held <= 2 * (64 * 1024 + stream.len()), "a builder claimed {most_held} bytes");
    }
    check_stream(&framed, Wire::for_agent);
}

/// Returns the most room that the decoder took.
fn check_stream<In: Serialize + DeserializeOwned>(stream: &[u8], wire: fn() -> Wire<In>) -> usize {
    let (written, error, most_held) = pass_on(stream, usize::MAX, wire());
    let (in_pieces, error_in_pieces, _) = pass_on(stream, 1 + stream.len() % 7, wire());
    assert_eq!((&written, &error), (&in_pieces, &error_in_pieces), "the split matters");
    assert!(error.is_none_or(|error| error.len() < 60 && !error.contains(['"', '`'])), "an error quotes the frame");
    let (again, error, _) = pass_on(&written, usize::MAX, wire());
    assert_eq!((again, error), (written, None), "what was written reads differently");
    most_held
}

/// Writes again each frame that it reads, up to the first error.
fn pass_on<In: Serialize + DeserializeOwned>(
    stream: &[u8],
    piece: usize,
    mut wire: Wire<In>,
) -> (BytesMut, Option<String>, usize) {
    let (mut buffer, mut written, mut most_held) = (BytesMut::new(), BytesMut::new(), 0);
    for piece in stream.chunks(piece) {
        buffer.extend_from_slice(piece);
        loop {
            let frame = wire.decode(&mut buffer);
            most_held = buffer.capacity().max(most_held);
            match frame {
                Ok(Some(frame)) => wire.encode(frame, &mut written).expect("what was read can be written"),
                Ok(None) => break,
                Err(error) => return (written, Some(error.to_string()), most_held),
            }
        }
    }
    (written, None, most_held)
}
