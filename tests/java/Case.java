import java.io.IOException;

/** Runs a case's calls, which say what they are. With an argument, it first rehearses them and waits. */
public final class Case {
    private static boolean isRehearsing;

    private Case() {}

    public static void say(Object... words) {
        StringBuilder line = new StringBuilder();
        for (Object word : words) {
            line.append(line.length() == 0 ? "" : " ").append(word);
        }
        if (!isRehearsing) {
            System.out.println(line);
        }
    }

    public static void main(String[] arguments) throws IOException, ReflectiveOperationException {
        if (arguments.length > 0) {
            isRehearsing = true;
            Target.calls();
            isRehearsing = false;
            System.out.println("ready");
            System.in.read();
        }
        Target.calls();
    }
}
