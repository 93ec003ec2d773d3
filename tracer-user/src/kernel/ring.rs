//! Reads the eBPF ring buffer.
//!
//! aya's reader hides the positions that a watermark needs, and publishes its own after every record, which
//! takes a cache line from the target each time. The layout is that of the kernel's `kernel/bpf/ringbuf.c`.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use aya_obj::generated::{BPF_RINGBUF_BUSY_BIT, BPF_RINGBUF_DISCARD_BIT, BPF_RINGBUF_HDR_SZ};
use memmap2::{MmapOptions, MmapRaw};

const PAGE: usize = 4096;

/// Space is handed back in steps of this size.
const RELEASE_BYTES: u64 = 256 << 10;

pub struct Ring {
    /// The reader's position.
    consumer: MmapRaw,
    /// The writers' position, then the data twice over, so that no record wraps around.
    producer: MmapRaw,
    bytes: u64,
    position: u64,
}

impl Ring {
    pub fn new(map: BorrowedFd, bytes: u32) -> io::Result<Self> {
        let consumer = MmapOptions::new().len(PAGE).map_raw(map.as_raw_fd())?;
        let producer = MmapOptions::new()
            .offset(PAGE as u64)
            .len(PAGE + 2 * bytes as usize)
            .map_raw_read_only(map.as_raw_fd())?;
        Ok(Self { consumer, producer, bytes: bytes.into(), position: 0 })
    }

    /// The end of everything reserved so far, finished or not.
    pub fn reserved(&self) -> u64 {
        // SAFETY: the mapping starts with this counter.
        unsafe { &*self.producer.as_ptr().cast::<AtomicU64>() }.load(Ordering::Acquire)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Passes on the records before `end`, up to the first that is still being written.
    pub fn read(&mut self, end: u64, mut take: impl FnMut(&[u8])) {
        let mut released = self.position;
        while self.position < end {
            // SAFETY: the position is that of a reserved record, which starts with its aligned length.
            let (header, length) = unsafe {
                let header = self.producer.as_ptr().add(PAGE + (self.position & (self.bytes - 1)) as usize);
                (header, (*header.cast::<AtomicU32>()).load(Ordering::Acquire))
            };
            if length & BPF_RINGBUF_BUSY_BIT != 0 {
                break;
            }
            if length & BPF_RINGBUF_DISCARD_BIT == 0 {
                // SAFETY: the record is finished, and nothing writes it until its space is released.
                take(unsafe {
                    std::slice::from_raw_parts(header.add(BPF_RINGBUF_HDR_SZ as usize), length as usize)
                });
            }
            self.position +=
                u64::from((length & !BPF_RINGBUF_DISCARD_BIT) + BPF_RINGBUF_HDR_SZ).next_multiple_of(8);
            if self.position - released >= RELEASE_BYTES {
                released = self.release();
            }
        }
        self.release();
    }

    fn release(&mut self) -> u64 {
        // SAFETY: the mapping starts with this counter.
        unsafe { AtomicU64::from_ptr(self.consumer.as_mut_ptr().cast()) }
            .store(self.position, Ordering::Release);
        self.position
    }
}
