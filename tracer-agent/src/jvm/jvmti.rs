//! The parts of JVMTI that the agent uses. Functions, events and capabilities go by their numbers in its specification.

use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{CStr, c_char, c_void};
use core::ptr::null_mut;

use super::jni::{self, Id, Object};
use crate::classfile::descriptor;
use crate::protocol::Member;

const VERSION_1_2: i32 = 0x3001_0200;

pub const VM_INIT: usize = 50;
pub const CLASS_FILE_LOAD: usize = 54;
pub const CLASS_PREPARE: usize = 56;
pub const GARBAGE_COLLECTION_FINISH: usize = 82;
pub const OBJECT_FREE: usize = 83;

/// `can_tag_objects`, `can_get_bytecodes`, `can_generate_garbage_collection_events`,
/// `can_generate_object_free_events`, `can_get_constant_pool` and `can_retransform_classes`.
/// None slows a running JVM.
const CAPABILITIES: u128 = 1 | 1 << 3 | 1 << 31 | 1 << 32 | 1 << 35 | 1 << 37;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Tool(*mut *const *const c_void);

// SAFETY: any thread may use an environment.
unsafe impl Send for Tool {}
// SAFETY: likewise.
unsafe impl Sync for Tool {}

/// The error's number.
type Outcome<T> = Result<T, i32>;

macro_rules! call {
    ($tool:expr, $number:literal $_name:ident($($argument:expr => $type:ty),*)) => {{
        // SAFETY: the function with this number has this signature, and the environment has not been disposed of.
        let error = unsafe {
            let function: unsafe extern "C" fn(Tool, $($type),*) -> i32 = core::mem::transmute(*(*$tool.0).add($number - 1));
            function($tool, $($argument),*)
        };
        if error == 0 { Ok(()) } else { Err(error) }
    }};
}

/// For a function that gives one result about one thing.
macro_rules! ask {
    ($tool:expr, $number:literal $name:ident($subject:expr => $type:ty) -> $result:ty) => {{
        let mut result = <$result>::default();
        call!($tool, $number $name($subject => $type, &raw mut result => *mut $result)).map(|()| result)
    }};
}

macro_rules! list {
    ($tool:expr, $number:literal $name:ident($($subject:expr => $type:ty)?) -> $item:ty) => {{
        let (mut count, mut items) = (0, null_mut());
        call!($tool, $number $name($($subject => $type,)? &raw mut count => *mut i32, &raw mut items => *mut *mut $item))
            .map(|()| $tool.take(items, count as usize))
    }};
}

impl Tool {
    pub fn new() -> Option<Self> {
        jni::interface(VERSION_1_2).map(|tool| Self(tool.cast()))
    }

    pub fn add_capabilities(self) -> Outcome<()> {
        call!(self, 142 AddCapabilities(&CAPABILITIES => &u128))
    }

    /// This also drops its tags.
    ///
    /// # Safety
    /// No thread may be using it, or use it again.
    pub unsafe fn dispose(self) {
        _ = call!(self, 127 DisposeEnvironment());
    }

    /// Turns on these events, each with its callback, and turns off the others that the agent uses.
    pub fn listen(self, callbacks: &[(usize, *const ())]) -> Outcome<()> {
        let mut table = [core::ptr::null(); OBJECT_FREE + 1 - VM_INIT];
        callbacks.iter().for_each(|&(event, callback)| table[event - VM_INIT] = callback);
        if !callbacks.is_empty() {
            call!(self, 122 SetEventCallbacks(table.as_ptr() => *const *const (), size_of_val(&table) as i32 => i32))?;
        }
        [VM_INIT, CLASS_FILE_LOAD, CLASS_PREPARE, GARBAGE_COLLECTION_FINISH, OBJECT_FREE]
            .into_iter()
            .try_for_each(|event| {
                let is_on = !table[event - VM_INIT].is_null();
                // SAFETY: this is `SetEventNotificationMode`, which takes further arguments that are reserved.
                let error = unsafe {
                    let function: unsafe extern "C" fn(Self, i32, i32, Option<Object>, ...) -> i32 =
                        core::mem::transmute(*(*self.0).add(1));
                    function(self, is_on.into(), event as i32, None)
                };
                if error != 0 && is_on { Err(error) } else { Ok(()) }
            })
    }

    /// Copies what the JVM has allocated, and frees that.
    fn take<T: Copy>(self, items: *mut T, count: usize) -> Vec<T> {
        // SAFETY: the JVM gave that many.
        let copy = (0..count).map(|position| unsafe { items.add(position).read() }).collect();
        _ = call!(self, 47 Deallocate(items => *mut T));
        copy
    }

    fn take_text(self, text: *mut c_char) -> String {
        // SAFETY: the JVM gave a C string.
        let length = unsafe { CStr::from_ptr(text) }.count_bytes();
        String::from_utf8(self.take(text.cast(), length)).unwrap_or_default()
    }

    /// A copy that the JVM is to free.
    pub fn give(self, bytes: &[u8]) -> Outcome<*mut u8> {
        let copy = ask!(self, 46 Allocate(bytes.len() => usize) -> *mut u8)?;
        // SAFETY: it has that much room.
        unsafe { copy.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(copy)
    }

    pub fn error_name(self, error: i32) -> String {
        ask!(self, 128 GetErrorName(error => i32) -> *mut c_char)
            .map(|name| self.take_text(name))
            .unwrap_or_default()
    }

    pub fn loaded_classes(self) -> Vec<Object> {
        list!(self, 78 GetLoadedClasses() -> Object).unwrap_or_default()
    }

    pub fn retransform(self, classes: &[Object]) -> Outcome<()> {
        call!(self, 152 RetransformClasses(classes.len() as i32 => i32, classes.as_ptr() => *const Object))
    }

    pub fn class_name(self, class: Object) -> String {
        let mut text = null_mut();
        let outcome =
            call!(self, 48 GetClassSignature(class => Object, &raw mut text => *mut *mut c_char, 0 => usize));
        outcome.map(|()| descriptor::class_name(&self.take_text(text)).into()).unwrap_or_default()
    }

    pub fn is_initialised(self, class: Object) -> bool {
        ask!(self, 49 GetClassStatus(class => Object) -> i32).is_ok_and(|status| status & 4 != 0)
    }

    pub fn class_flags(self, class: Object) -> u16 {
        ask!(self, 51 GetClassModifiers(class => Object) -> i32).unwrap_or_default() as u16
    }

    pub fn loader(self, class: Object) -> Option<Object> {
        ask!(self, 57 GetClassLoader(class => Object) -> Option<Object>).ok().flatten()
    }

    pub fn identity_hash(self, object: Object) -> i32 {
        ask!(self, 58 GetObjectHashCode(object => Object) -> i32).unwrap_or_default()
    }

    /// This and the next fail for a class that is not yet linked.
    pub fn methods(self, class: Object) -> Option<Vec<(Id, Member)>> {
        let ids = list!(self, 52 GetClassMethods(class => Object) -> Id).ok()?;
        Some(ids.into_iter().filter_map(|id| Some((id, self.method(id)?))).collect())
    }

    pub fn fields(self, class: Object) -> Option<Vec<(Id, Member)>> {
        let field = |id| {
            let (mut name, mut descriptor, mut flags) = (null_mut(), null_mut(), 0);
            call!(self, 62 GetFieldModifiers(class => Object, id => Id, &raw mut flags => *mut i32)).ok()?;
            call!(self, 60 GetFieldName(class => Object, id => Id, &raw mut name => *mut *mut c_char, &raw mut descriptor => *mut *mut c_char, 0 => usize)).ok()?;
            Some((
                id,
                Member {
                    name: self.take_text(name),
                    descriptor: self.take_text(descriptor),
                    flags: flags as u16,
                },
            ))
        };
        Some(
            list!(self, 53 GetClassFields(class => Object) -> Id)
                .ok()?
                .into_iter()
                .filter_map(field)
                .collect(),
        )
    }

    pub fn method(self, id: Id) -> Option<Member> {
        let (mut name, mut descriptor) = (null_mut(), null_mut());
        let flags = ask!(self, 66 GetMethodModifiers(id => Id) -> i32).ok()? as u16;
        call!(self, 64 GetMethodName(id => Id, &raw mut name => *mut *mut c_char, &raw mut descriptor => *mut *mut c_char, 0 => usize)).ok()?;
        Some(Member { name: self.take_text(name), descriptor: self.take_text(descriptor), flags })
    }

    pub fn declaring_class(self, method: Id) -> Option<Object> {
        ask!(self, 65 GetMethodDeclaringClass(method => Id) -> Option<Object>).ok().flatten()
    }

    pub fn instructions(self, method: Id) -> Vec<u8> {
        list!(self, 75 GetBytecodes(method => Id) -> u8).unwrap_or_default()
    }

    /// With the count that a class file would state.
    pub fn constants(self, class: Object) -> Option<(u16, Vec<u8>)> {
        let (mut count, mut length, mut bytes) = (0, 0, null_mut());
        call!(self, 146 GetConstantPool(class => Object, &raw mut count => *mut i32, &raw mut length => *mut i32, &raw mut bytes => *mut *mut u8)).ok()?;
        Some((count as u16, self.take(bytes, length as usize)))
    }

    pub fn property(self, name: &CStr) -> String {
        ask!(self, 131 GetSystemProperty(name.as_ptr() => *const c_char) -> *mut c_char)
            .map(|text| self.take_text(text))
            .unwrap_or_default()
    }

    pub fn current_thread(self) -> Option<Object> {
        let mut thread = None;
        call!(self, 18 GetCurrentThread(&raw mut thread => *mut Option<Object>)).ok().and(thread)
    }

    /// The method and the offset in it, of one of this thread's frames.
    pub fn frame(self, depth: usize) -> Option<(Id, usize)> {
        let (mut method, mut offset) = (Id(0), 0);
        call!(self, 19 GetFrameLocation(None => Option<Object>, depth as i32 => i32, &raw mut method => *mut Id, &raw mut offset => *mut usize)).ok()?;
        Some((method, offset))
    }

    #[inline(always)]
    pub fn tag(self, object: Object) -> Option<u64> {
        ask!(self, 106 GetTag(object => Object) -> u64).ok()
    }

    pub fn set_tag(self, object: Object, tag: u64) -> Option<()> {
        call!(self, 107 SetTag(object => Object, tag => u64)).ok()
    }
}
