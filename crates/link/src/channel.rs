//! An SSH channel as a stream that cannot stall its session.
//!
//! The library stops a whole session while one channel's data is unread. So a channel whose reader falls behind is
//! closed instead, and its job attaches again from the offset that it has reached.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{Stream as Source, StreamExt, stream};
use russh::{Channel, ChannelMsg, client::Msg};
use tokio::{io::AsyncRead, sync::mpsc};
use tokio_util::io::StreamReader;

use crate::Stream;

/// Well within the silence that the other channels' readers put up with.
const READER_PATIENCE: Duration = Duration::from_secs(2);
const PACKETS_AHEAD: usize = 8;

/// `place` is kept until the channel is closed.
pub fn into_stream(channel: Channel<Msg>, place: impl Send + 'static) -> Box<dyn Stream> {
    let (incoming, outgoing) = channel.split();
    let packets = stream::unfold(incoming, async |mut incoming| {
        loop {
            match incoming.wait().await? {
                ChannelMsg::Data { data } => return Some((data, incoming)),
                ChannelMsg::Eof => return None,
                _ => {}
            }
        }
    });
    let (writer, (reader, pump)) = (Box::pin(outgoing.make_writer()), pumped(packets));
    tokio::spawn(async move {
        pump.await;
        let _ = outgoing.close().await;
        drop(place);
    });
    Box::new(tokio::io::join(reader, writer))
}

/// The pump ends, and drops `packets`, once they end or the reader is gone or behind.
fn pumped(packets: impl Source<Item = Bytes>) -> (impl AsyncRead + Send + Unpin + 'static, impl Future<Output = ()>) {
    let (sender, mut receiver) = mpsc::channel::<Bytes>(PACKETS_AHEAD);
    let pump = async move {
        let mut packets = std::pin::pin!(packets.take_until(sender.closed()));
        while let Some(packet) = packets.next().await
            && sender.send_timeout(packet, READER_PATIENCE).await.is_ok()
        {}
    };
    (StreamReader::new(stream::poll_fn(move |context| receiver.poll_recv(context)).map(io::Result::Ok)), pump)
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, time::Instant};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_falls_behind_gets_an_unbroken_start_and_then_the_end() {
        let ((mut reader, pump), began) = (pumped(stream::iter(0..=255).map(|byte| vec![byte].into())), Instant::now());
        pump.await;
        let mut read = Vec::new();
        reader.read_to_end(&mut read).await.unwrap();
        assert_eq!((read, began.elapsed()), ((0..PACKETS_AHEAD as u8).collect(), READER_PATIENCE));
    }
}
