//! The JDK's methods whose code HotSpot may not run.

use super::{ClassFile, Member, Reader};

/// From Java 9 on, they are annotated.
const FIRST_ANNOTATED_VERSION: u16 = 53;

/// Those of Java 8 that are not native, from its `vmSymbols.hpp`.
const UNANNOTATED: [(&str, &str); 17] = [
    ("java/lang/Object", "<init>"),
    (
        "java/lang/Math",
        "abs sin cos tan atan2 sqrt log log10 pow exp min max addExact decrementExact incrementExact multiplyExact negateExact subtractExact",
    ),
    (
        "java/lang/Boolean Byte Character Short Integer Long Float Double",
        "valueOf booleanValue byteValue charValue shortValue intValue longValue floatValue doubleValue floatToIntBits doubleToLongBits numberOfLeadingZeros numberOfTrailingZeros bitCount reverseBytes",
    ),
    ("java/lang/Integer", "toString"),
    ("java/lang/String", "<init> compareTo indexOf equals"),
    ("java/lang/StringBuilder StringBuffer", "<init> append toString"),
    ("java/lang/ref/Reference", "get"),
    ("java/lang/reflect/Method", "invoke"),
    ("java/lang/reflect/Array", "newInstance"),
    ("java/util/Arrays", "copyOf copyOfRange equals"),
    ("java/nio/Buffer", "checkIndex"),
    (
        "java/math/BigInteger",
        "multiplyToLen implSquareToLen implMulAdd implMontgomeryMultiply implMontgomerySquare",
    ),
    ("sun/misc/Unsafe", "getAndAddInt getAndAddLong getAndSetInt getAndSetLong getAndSetObject"),
    ("sun/nio/cs/ISO_8859_1$Encoder", "encodeISOArray"),
    ("sun/security/provider/SHA SHA2 SHA5", "implCompress0"),
    ("sun/security/provider/DigestBase", "implCompressMultiBlock0"),
    (
        "com/sun/crypto/provider/AESCrypt CipherBlockChaining GHASH",
        "implEncryptBlock implDecryptBlock implEncrypt implDecrypt processBlocks",
    ),
];

impl<'a> ClassFile<'a> {
    pub fn is_intrinsic(&self, method: &Member<'a>) -> bool {
        if self.version < FIRST_ANNOTATED_VERSION {
            let has = |words: &str, wanted: &str| words.split(' ').any(|word| word == wanted);
            return UNANNOTATED.iter().any(|(classes, methods)| {
                let (package, classes) = classes.rsplit_once('/').unwrap_or_default();
                self.name.rsplit_once('/').is_some_and(|own| own.0 == package && has(classes, own.1))
                    && has(methods, method.name)
            });
        }
        let types = self
            .attribute(method, "RuntimeVisibleAnnotations")
            .and_then(|body| Reader(body).list(|reader| annotation(reader, 0)));
        let mut names = types.into_iter().flatten().filter_map(|index| self.constants.text(index));
        names.any(|name| name.starts_with("Ljdk/internal/") && name.ends_with("IntrinsicCandidate;"))
    }
}

/// Returns the index of its type.
fn annotation(reader: &mut Reader, depth: u8) -> Option<u16> {
    let name = reader.u16()?;
    reader.list(|reader| reader.u16().and_then(|_| skip_value(reader, depth + 1)))?;
    Some(name)
}

fn skip_value(reader: &mut Reader, depth: u8) -> Option<()> {
    match reader.u8().filter(|_| depth < 16)? {
        b'@' => annotation(reader, depth).map(drop),
        b'[' => reader.list(|reader| skip_value(reader, depth + 1)).map(drop),
        b'e' => reader.take(4).map(drop),
        _ => reader.take(2).map(drop),
    }
}
