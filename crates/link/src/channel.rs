//! An SSH channel as a stream that cannot stall its session.
//!
//! The library stops a whole session while one channel's data is unread. So a channel whose reader falls behind is
//! closed instead, and its job attaches again from the offset that it has reached.

use std::{
    collections::BTreeMap,
    io,
    sync::{Mutex, MutexGuard, Weak},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use russh::{Channel, client::Msg};
use tokio::{io::AsyncRead, sync::mpsc};
use tokio_util::{
    io::StreamReader,
    sync::{CancellationToken, DropGuard},
};

use crate::Stream;

/// Well within the silence that the other channels' readers put up with.
const READER_PATIENCE: Duration = Duration::from_secs(2);
const PACKETS_AHEAD: usize = 8;

/// Hands a session's packets straight to their readers. With the library's own queue, each would wake one more task.
#[derive(Default)]
pub struct Readers(Mutex<BTreeMap<u32, Reader>>);

struct Reader {
    packets: mpsc::Sender<Bytes>,
    _closes_the_channel: DropGuard,
}

impl Readers {
    pub async fn deliver(&self, channel: u32, packet: &[u8]) {
        let Some(packets) = self.by_channel().get(&channel).map(|reader| reader.packets.clone()) else { return };
        if packets.send_timeout(Bytes::copy_from_slice(packet), READER_PATIENCE).await.is_err() {
            self.end(channel);
        }
    }

    /// Its reader gets what has been delivered, and then the end.
    pub fn end(&self, channel: u32) {
        self.by_channel().remove(&channel);
    }

    /// `over` is canceled once the packets end, or the reader is gone or behind.
    fn add(&self, channel: u32, over: &CancellationToken) -> impl AsyncRead + Send + Unpin + use<> {
        let ((packets, mut delivered), guard) = (mpsc::channel(PACKETS_AHEAD), over.clone().drop_guard());
        self.by_channel().insert(channel, Reader { packets, _closes_the_channel: over.clone().drop_guard() });
        let packets = stream::poll_fn(move |context| {
            let _held_by_the_reader = &guard;
            delivered.poll_recv(context)
        });
        StreamReader::new(packets.map(io::Result::Ok))
    }

    fn by_channel(&self) -> MutexGuard<'_, BTreeMap<u32, Reader>> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

/// Runs a command on a new channel. `place` is kept until the channel is closed.
pub async fn run(
    channel: Channel<Msg>,
    command: String,
    readers: Weak<Readers>,
    place: impl Send + 'static,
) -> Result<Box<dyn Stream>, russh::Error> {
    let (number, over, outgoing) = (channel.id().number(), CancellationToken::new(), channel.split().1);
    let reader = readers.upgrade().ok_or(russh::Error::Disconnect)?.add(number, &over);
    outgoing.exec(false, command).await?;
    let stream = tokio::io::join(reader, Box::pin(outgoing.make_writer()));
    tokio::spawn(async move {
        over.cancelled().await;
        readers.upgrade().into_iter().for_each(|readers| readers.end(number));
        let _ = Box::pin(outgoing.close()).await;
        drop(place);
    });
    Ok(Box::new(stream))
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, time::Instant};

    use super::*;

    async fn rest_of(mut reader: impl AsyncRead + Unpin) -> Vec<u8> {
        let mut read = Vec::new();
        reader.read_to_end(&mut read).await.unwrap();
        read
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_falls_behind_gets_an_unbroken_start_and_holds_up_its_neighbour_once() {
        let (readers, [slow_is_over, other_is_over]) = (Readers::default(), [(); 2].map(|()| CancellationToken::new()));
        let (slow, other, began) = (readers.add(1, &slow_is_over), readers.add(2, &other_is_over), Instant::now());
        for byte in 0..=255 {
            readers.deliver(1, &[byte]).await;
        }
        readers.deliver(2, b"whole").await;
        assert_eq!([slow_is_over.is_cancelled(), other_is_over.is_cancelled()], [true, false]);
        assert_eq!((rest_of(slow).await, began.elapsed()), ((0..PACKETS_AHEAD as u8).collect(), READER_PATIENCE));

        drop(readers);
        assert_eq!(rest_of(other).await, b"whole");
    }

    #[test]
    fn a_channel_is_closed_when_its_reader_goes() {
        let (readers, over) = (Readers::default(), CancellationToken::new());
        let reader = readers.add(1, &over);
        assert!(!over.is_cancelled());
        drop(reader);
        assert!(over.is_cancelled());
    }
}
