import java.io.IOException;
import java.io.InputStream;
import java.util.function.IntConsumer;

/** One class in several loaders, which pass on nothing but `java.*`. Each round makes new ones. */
final class Target {
    public static class Base {
        public void serve(int number) {}
    }

    public static class Plugin extends Base implements IntConsumer {
        @Override
        public void serve(int number) {
            super.serve(number);
        }

        @Override
        public void accept(int number) {
            serve(number);
        }
    }

    static class Island extends ClassLoader {
        @Override
        protected Class<?> loadClass(String name, boolean resolve) throws ClassNotFoundException {
            Class<?> known =
                name.startsWith("java.") ? Class.forName(name, false, null) : findLoadedClass(name);
            if (known != null) {
                return known;
            }
            try (InputStream file = getSystemResourceAsStream(name + ".class")) {
                byte[] bytes = new byte[1 << 16];
                return defineClass(name, bytes, 0, file.read(bytes));
            } catch (IOException failure) {
                throw new ClassNotFoundException(name, failure);
            }
        }
    }

    private static final Island LASTING = new Island();

    private Target() {}

    static void calls() throws ReflectiveOperationException {
        int number = 0;
        for (Island island : new Island[] {LASTING, new Island(), new Island()}) {
            Case.say("serve", ++number);
            ((IntConsumer)island.loadClass("Target$Plugin").getConstructor().newInstance()).accept(number);
        }
    }
}
