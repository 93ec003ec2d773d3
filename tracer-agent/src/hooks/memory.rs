//! Reads the program's memory. A pointer may lead anywhere, so the kernel does that, a block at a time.

use core::mem::MaybeUninit;

const BLOCK_BYTES: usize = 256;
const PAGE_BYTES: u64 = 4096;

pub struct Reader {
    /// Zero if the kernel may not be asked.
    pub tid: u32,
    /// The hook has written to the page of this address.
    pub stack: u64,
    /// One more than the address of the block that is at hand.
    held: u64,
    block: MaybeUninit<[u8; BLOCK_BYTES]>,
}

/// # Safety
/// The call must be harmless with these arguments.
pub unsafe fn system_call(number: u64, [first, second, third, fourth, fifth, sixth]: [u64; 6]) -> i64 {
    let result;
    // SAFETY: the caller has promised that.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") first, in("rsi") second, in("rdx") third, in("r10") fourth, in("r8") fifth, in("r9") sixth,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        )
    };
    result
}

impl Reader {
    #[inline(always)]
    pub fn new(tid: u32, stack: u64) -> Self {
        Self { tid, stack, held: 0, block: MaybeUninit::uninit() }
    }

    /// The program may have changed its memory.
    pub fn forget(&mut self) {
        self.held = 0;
    }

    /// # Safety
    /// `to` must have room for `bytes`.
    pub unsafe fn copy(&self, to: *mut u8, address: u64, bytes: u64) -> bool {
        const PROCESS_VM_READV: u64 = 310;
        let (local, remote) = ([to as u64, bytes], [address, bytes]);
        let arguments = [self.tid.into(), local.as_ptr() as u64, 1, remote.as_ptr() as u64, 1, 0];
        // SAFETY: it writes only to `to`.
        bytes == 0 || self.tid != 0 && unsafe { system_call(PROCESS_VM_READV, arguments) } == bytes as i64
    }

    /// The bytes from an address to the end of its block.
    #[inline(always)]
    pub fn from(&mut self, address: u64) -> Option<&[u8]> {
        let within = address as usize % BLOCK_BYTES;
        let start = address - within as u64;
        if address / PAGE_BYTES == self.stack / PAGE_BYTES && address >= self.stack {
            // SAFETY: that page is mapped, and this part of it is the program's.
            return Some(unsafe { core::slice::from_raw_parts(address as *const u8, BLOCK_BYTES - within) });
        }
        if core::mem::take(&mut self.held) != start + 1 {
            let block = self.block.as_mut_ptr().cast();
            // SAFETY: the block has that much room.
            unsafe { self.copy(block, start, BLOCK_BYTES as u64) }.then_some(())?;
        }
        self.held = start + 1;
        // SAFETY: it has been filled.
        unsafe { self.block.assume_init_ref() }.get(within..)
    }

    #[inline(never)]
    pub fn load(&mut self, address: u64, bytes: u8) -> Option<u64> {
        if let Some(word) = self.from(address)?.first_chunk() {
            return Some(
                u64::from_le_bytes(*word) & u64::MAX.unbounded_shr(64 - 8 * u32::from(bytes.min(8))),
            );
        }
        (0..bytes.into()).rev().try_fold(0, |word, position| {
            Some(word << 8 | u64::from(*self.from(address.wrapping_add(position))?.first()?))
        })
    }

    #[inline(never)]
    pub fn measure(&mut self, address: u64, limit: u64) -> Option<u64> {
        let mut length = 0;
        while length < limit {
            let bytes = self.from(address.wrapping_add(length))?;
            match bytes.iter().position(|&byte| byte == 0) {
                Some(end) => return Some(limit.min(length + end as u64)),
                None => length += bytes.len() as u64,
            }
        }
        Some(limit)
    }

    /// The bytes, if they lie in the block that was last read.
    pub fn at_hand(&mut self, address: u64, bytes: u64) -> Option<&[u8]> {
        (self.held == address - address % BLOCK_BYTES as u64 + 1).then_some(())?;
        self.from(address)?.get(..bytes as usize)
    }
}
